"""An agent's day, as `user`. The test host serves the directory `site` as https://site.test."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox
from support import REPOSITORY, cubelet, eventually, visit

SITE = Path("site").absolute()
MIRRORS = {
    "PIP_INDEX_URL": "https://site.test/simple",
    "NPM_CONFIG_REGISTRY": "https://site.test/npm",
    "NPM_CONFIG_AUDIT": "false",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
}
PROJECT = {
    "requirements.txt": "pytest\n",
    "test_sum.py": "def test_sum():\n    assert sum([1, 2]) == 3\n",
    "package.json": json.dumps({"dependencies": {"greet": "1"}, "scripts": {"dev": "node dev.js"}}),
    "dev.js": "require('http').createServer((_, r) => r.end(require('greet'))).listen(5173, '::1')",
}
GREET = {"name": "greet", "version": "1.0.0", "bin": {"greet": "cli.js"}}


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


@pytest.fixture(scope="module")
def published():
    write(Path("project"), PROJECT)
    sh(f"""cd project; git init -qb main; git add .
        git -c user.name=Test -c user.email=test@site.test commit -qm Start
        git clone -q --bare . {SITE}/project.git; git -C {SITE}/project.git update-server-info""")
    for wheel in Path(os.environ["SDK_DIRECTORY"], "../wheels").glob("*.whl"):
        directory = SITE / "simple" / wheel.name.split("-")[0].lower()
        directory.mkdir(parents=True)
        shutil.copy(wheel, directory)
    package = {
        "package.json": json.dumps(GREET),
        "index.js": "module.exports = 'hello'",
        "cli.js": "#!/usr/bin/env node\nconsole.log(require('.'))",
    }
    write(Path("package"), package)
    release = {**GREET, "dist": {"tarball": "https://site.test/npm/greet.tgz"}}
    index = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    write(SITE, {"npm/greet": json.dumps(index)})
    sh(f"tar -czf {SITE}/npm/greet.tgz package")


def test_an_agent_clones_installs_tests_and_previews_in_base(published):
    sandbox = Sandbox.create(envs=MIRRORS)

    def run(script, cwd="/home/user/project"):
        return sandbox.commands.run(script, cwd=cwd, timeout=200).stdout.strip()

    assert run("echo $(whoami) $PWD $(sudo whoami)", cwd=None) == "user /home/user root"
    run("git clone https://site.test/project.git", cwd=None)
    assert "1 passed" in run("pip install -r requirements.txt && pytest")
    run("python3 -m venv env && env/bin/pip install pytest")
    assert "1 passed" in run("env/bin/pytest")
    assert run("npm install --silent && npm install --silent --global greet && greet") == "hello"
    sandbox.commands.run("npm run dev", cwd="/home/user/project", background=True)
    eventually(lambda: visit(sandbox, 5173).text == "hello")
    assert run("find /home/user ! -user user") == ""


def test_sudo_apt_get_install_works_in_the_debian_template():
    # The mirror has one real package, and empty stand-ins for those that the recipe asks for.
    names = "build-essential ca-certificates curl git nodejs npm python3-pip python3-venv greet"
    for name in names.split():
        control = (
            f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: Test\nDescription: -\n"
        )
        write(Path("debs", name), {"DEBIAN/control": control})
    write(Path("debs/greet"), {"usr/bin/greet": "#!/bin/sh\necho hello\n"})
    sh(f"""chmod +x debs/greet/usr/bin/greet; mkdir {SITE}/apt
        for name in {names}; do
            deb={SITE}/apt/$name.deb; dpkg-deb --build debs/$name $deb >/dev/null
            cat debs/$name/DEBIAN/control
            printf 'Filename: %s\\nSize: %s\\nSHA256: %s\\n\\n' ./$name.deb $(stat -c %s $deb) \\
                $(sha256sum <$deb | cut -c-64)
        done >{SITE}/apt/Packages""")
    cubelet("apply", "-f", f"{REPOSITORY}/templates/debian.yaml")
    cubelet("wait", "template/debian")
    sandbox = Sandbox.create("debian")
    result = sandbox.commands.run("sudo apt-get install -y greet >/dev/null && whoami && greet")
    assert result.stdout == "user\nhello\n" and "sudo:" not in result.stderr
    assert sandbox.commands.run("whoami", user="root").stdout == "root\n"
