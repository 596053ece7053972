//! Commands in a running container.

use cubelet_sandbox_core::{
    ErrorKind,
    adapter::{Command, Guest},
};

use crate::rig::*;

#[test]
fn the_number_of_commands_is_bounded() {
    with_rig(async |rig| {
        let (container, sleep) = (rig.idle().await, Command::new(["sleep", "100000"]));
        for _ in 0..256 {
            rig.runtime.exec(&container, &sleep).await.unwrap();
        }
        let error = rig.runtime.exec(&container, &sleep).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
    });
}

#[test]
fn the_size_of_a_command_is_bounded() {
    with_rig(async |rig| {
        let (container, mut command) = (rig.idle().await, shell("true"));
        command.env.push(("LARGE".into(), "x".repeat(8 << 20)));
        let error = rig.runtime.exec(&container, &command).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.message().contains("8 MiB"),
            "{error}"
        );
        assert_eq!(rig.sh(&container, "echo unharmed").await, "unharmed\n");
    });
}
