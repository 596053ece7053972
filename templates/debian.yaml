# The E2B template `debian`: a system of its own, in which `sudo apt-get install` works.
#   sudo cubelet apply -f templates/debian.yaml && sudo cubelet wait template/debian
apiVersion: cubelet.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: debian
spec:
  setup:
    # The package lists stay, so that an install needs no update first.
    - apt-get update
    - >-
      apt-get install --yes --no-install-recommends
      build-essential ca-certificates curl git nodejs npm python3-pip python3-venv sudo
    - useradd --create-home --shell /bin/bash user
    - |
      cat >/etc/sudoers.d/user <<'END'
      Defaults:user !fqdn, env_keep += "DEBIAN_FRONTEND http_proxy https_proxy no_proxy"
      user ALL=(ALL:ALL) NOPASSWD: ALL
      END
      chmod 440 /etc/sudoers.d/user
    # Debian's /etc/profile sets PATH anew for each command.
    - echo 'PATH=$HOME/.local/bin:$PATH' >/etc/profile.d/local-bin.sh
  podTemplate:
    spec:
      containers:
        - name: main
          image: debian:12
          user: user
          stayUp: true
          keepFiles: true
          env:
            - {name: DEBIAN_FRONTEND, value: noninteractive}
            - {name: LANG, value: C.UTF-8}
            - {name: PIP_BREAK_SYSTEM_PACKAGES, value: "1"}
            - {name: NPM_CONFIG_PREFIX, value: /home/user/.local}
