//! The built-in runtime's helper, for programs that do not serve as their own.

use std::process::ExitCode;

fn main() -> ExitCode {
    cubelet_runtime_oci::run_helper_if_requested();
    eprintln!("Cubelet's runtime starts this program itself: name it in the `helper` setting");
    ExitCode::from(2)
}
