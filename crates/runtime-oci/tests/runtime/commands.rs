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
