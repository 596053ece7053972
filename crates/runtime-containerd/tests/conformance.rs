//! The conformance suite, on a real containerd.

use std::{env, sync::Arc, time::Duration};

use cubelet_conformance::{Case, Class};
use cubelet_images::ImageStore;
use cubelet_runtime_containerd::{ContainerdImages, ContainerdRuntime, Settings, Shim};
use cubelet_runtime_oci::BuiltinRuntime;
use cubelet_sandbox_core::InstanceId;
use cubelet_test_host::{Containerd, Inventory, isolated, require, scaled};

const INSTANCE: InstanceId = InstanceId::from_bits(0xc0ffee);

fn run_on(shim: fn(&Containerd) -> Shim, case: Case) {
    let busybox = require("busybox", "busybox-static");
    let mut builtin = cubelet_runtime_oci::Settings::default();
    let helper = env::current_exe().unwrap().parent().unwrap().with_file_name("cubelet-helper");
    assert!(helper.exists(), "cubelet-helper is not built: run `cargo build --workspace --bins`");
    builtin.helper = Some(helper);
    isolated(|scratch| {
        let containerd = Containerd::start(scratch);
        let (shim, mut settings) = (shim(&containerd), Settings::default());
        settings.socket = containerd.socket();
        settings.timeout_seconds = scaled(Duration::from_secs(20)).as_secs() as u32;
        let before = Inventory::take();
        case.within(scaled(Duration::from_secs(90))).run(scratch, &busybox, async || {
            let base =
                BuiltinRuntime::start(&scratch.join("base"), INSTANCE, builtin.clone()).await;
            let (base, dir) = (Arc::new(base.unwrap()), scratch.join("classes"));
            let runtime =
                ContainerdRuntime::start(base, &dir, INSTANCE, "test", &settings, shim.clone());
            let store = ImageStore::open(&scratch.join("images"), Default::default()).await;
            let images = ContainerdImages::new(store.unwrap(), INSTANCE, &settings);
            Class::new("test", runtime.unwrap(), images.unwrap())
        });
        containerd.assert_idle();
        for listing in ["images ls -q", "content ls -q", "leases ls -q"] {
            assert_eq!(containerd.ctr("cubelet", listing), "", "{listing}");
        }
        before.assert_nothing_leaked();
    });
}

mod runc_shim {
    cubelet_conformance::suite!(|case| super::run_on(|_| Default::default(), case));
}

/// As for Kata: no process of ours joins a container.
mod unknown_shim {
    cubelet_conformance::suite!(|case| super::run_on(
        |containerd| containerd.install_unknown_shim().to_owned().try_into().unwrap(),
        case
    ));
}
