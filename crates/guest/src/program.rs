//! Finding a program and becoming it, as a shell does.

use std::{
    ffi::CString,
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
};

use nix::{errno::Errno, unistd::execve};

use crate::cause;

/// Where programs are looked for when the environment has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Why a program did not start. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecFailure {
    missing: bool,
    message: String,
}

impl ExecFailure {
    fn new(program: &str, missing: bool, why: impl fmt::Display) -> Self {
        Self { missing, message: format!("cannot run {program:?}: {why}") }
    }

    /// Whether the program, or its interpreter, does not exist.
    pub fn is_missing(&self) -> bool {
        self.missing
    }

    /// What a shell would exit with: 127 if the program is missing, else 126.
    pub fn exit_code(&self) -> i32 {
        if self.missing { 127 } else { 126 }
    }
}

impl fmt::Display for ExecFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ExecFailure {}

/// Replaces this process with `argv`, which is looked up in the `PATH` of `env`. Returns only if
/// that fails. A text file with no `#!` line is given to `/bin/sh`.
pub fn exec(argv: &[String], env: &[(String, String)]) -> ExecFailure {
    let program = argv.first().map_or("", String::as_str);
    let arguments = c_strings(argv.iter().cloned());
    let variables = c_strings(env.iter().map(|(name, value)| format!("{name}={value}")));
    let (Some(arguments), Some(variables)) = (arguments, variables) else {
        return ExecFailure::new(program, false, "an argument or a variable holds a NUL byte");
    };

    let search =
        env.iter().rfind(|(name, _)| name == "PATH").map_or(DEFAULT_PATH, |(_, path)| path);
    let is_path = program.contains('/');
    let candidates = match is_path {
        true => vec![program.to_owned()],
        false => (search.split(':'))
            .map(|dir| format!("{}/{program}", if dir.is_empty() { "." } else { dir }))
            .filter(|path| Path::new(path).is_file())
            .collect(),
    };

    let mut failure = None;
    for path in candidates {
        let Ok(c_path) = CString::new(path.as_str()) else { continue };
        let Err(errno) = execve(&c_path, &arguments, &variables);
        if errno == Errno::ENOEXEC && is_text(&path) {
            let script = [&[c"/bin/sh".to_owned(), c_path], &arguments[1..]].concat();
            let _ = execve(&script[0], &script, &variables);
        }
        failure.get_or_insert_with(|| diagnose(program, Path::new(&path), errno));
    }
    failure.unwrap_or_else(|| {
        ExecFailure::new(
            program,
            true,
            format_args!("not found in the container's PATH ({search})"),
        )
    })
}

fn c_strings(texts: impl Iterator<Item = String>) -> Option<Vec<CString>> {
    texts.map(|text| CString::new(text).ok()).collect()
}

fn is_text(path: &str) -> bool {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).is_ok()
        && !start.contains(&0)
}

fn diagnose(program: &str, path: &Path, errno: Errno) -> ExecFailure {
    let (missing, why) = match errno {
        Errno::ENOENT if path.exists() => {
            (true, "its interpreter or dynamic loader is not in the container".into())
        }
        Errno::ENOENT | Errno::ENOTDIR => (true, "no such file in the container".into()),
        Errno::EACCES if path.is_dir() => (false, "it is a directory".into()),
        Errno::ENOEXEC => (false, "it is not a program for this machine's architecture".into()),
        other => (false, cause(&io::Error::from(other))),
    };
    ExecFailure::new(program, missing, why)
}
