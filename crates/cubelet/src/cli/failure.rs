//! How a command ends.

use std::process::ExitCode;

use cubelet_sandbox_core::{Error, ErrorKind};

use super::output::note;

/// The exit code of `run` and `exec` when Cubelet fails, and not the program.
pub(super) const OWN_FAILURE: u8 = 125;

pub(super) type Outcome = Result<ExitCode, Failure>;

#[derive(Debug)]
pub(super) enum Failure {
    Error(Error),
    /// The reader of our output has all that it wants.
    ClosedPipe,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Failure {
    pub(super) fn report(self, usual_code: u8) -> ExitCode {
        let Self::Error(error) = self else { return ExitCode::SUCCESS };
        note(&error);
        ExitCode::from(match error.kind() {
            ErrorKind::ProgramNotExecutable => 126,
            ErrorKind::ProgramNotFound => 127,
            _ => usual_code,
        })
    }
}

/// Reports each of several results, and fails if any did.
pub(super) fn report_each(results: impl IntoIterator<Item = Result<(), Failure>>) -> Outcome {
    let codes = results.into_iter().filter_map(Result::err).map(|failure| failure.report(1));
    let failed = codes.filter(|code| *code != ExitCode::SUCCESS).count() > 0;
    Ok(ExitCode::from(u8::from(failed)))
}

/// A program's exit code as our own.
pub(super) fn exit_code(code: i32) -> ExitCode {
    ExitCode::from(u8::try_from(code).unwrap_or(u8::MAX))
}
