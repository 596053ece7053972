//! The conformance suite, on each class.

use std::time::Duration;

use cubelet_conformance::{Case, Class};
use cubelet_images::ImageStore;
use cubelet_runtime_oci::BuiltinRuntime;
use cubelet_test_host::{Inventory, isolated, require, scaled};

use crate::rig::{INSTANCE, settings};

fn run_on(class: &str, case: Case) {
    let busybox = require("busybox", "busybox-static");
    if class != BuiltinRuntime::CLASS {
        require(class, class);
    }
    isolated(|scratch| {
        let before = Inventory::take();
        case.within(scaled(Duration::from_secs(60))).run(scratch, &busybox, async || {
            let runtime =
                BuiltinRuntime::start(&scratch.join("runtime"), INSTANCE, settings()).await;
            let images = ImageStore::open(&scratch.join("images"), Default::default()).await;
            Class::new(class, runtime.unwrap(), images.unwrap())
        });
        before.assert_nothing_leaked();
    });
}

mod builtin {
    cubelet_conformance::suite!(|case| super::run_on("builtin", case));
}

mod runc {
    cubelet_conformance::suite!(|case| super::run_on("runc", case));
}

mod crun {
    cubelet_conformance::suite!(|case| super::run_on("crun", case));
}

mod runsc {
    cubelet_conformance::suite!(|case| super::run_on("runsc", case));
}
