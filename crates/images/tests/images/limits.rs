//! The limits that no setting changes.

use std::{fs, path::Path};

use cubelet_sandbox_core::{ErrorKind::*, adapter::Images};
use serde_json::json;

use crate::support::{
    image::{TestImage, tar, write_blob, write_index},
    *,
};

#[test]
fn an_entry_of_a_layer_has_limits() {
    on_host(async || {
        let store = open().await;
        let link = |layer: image::Tar, number: u32| {
            layer.symlink(&format!("{number}"), &format!("{}", number + 1))
        };
        let through = |links| (0..links).fold(tar(), link).file("0/file", "");
        for (layer, words) in [
            (tar().pax("path", "d/".repeat(2048)).file("a", ""), "4095 bytes"),
            (tar().pax("comment", vec![b'x'; 1 << 20]).file("a", ""), "1 MiB"),
            (through(41), "no directory"),
        ] {
            assert_fails(
                import(&store, &TestImage::new(&[layer]), "app").await,
                InvalidArgument,
                words,
            );
            assert_store_is_empty();
        }
        import(&store, &TestImage::new(&[through(40)]), "app").await.unwrap();
    });
}

#[test]
fn a_source_has_limits() {
    on_host(async || {
        let (store, layout) = (open().await, Path::new("layout"));
        let image = TestImage::of_file("a").write_blobs(layout);
        let nest = |inner, _| {
            let index = json!({"schemaVersion": 2, "manifests": [inner]});
            write_blob(layout, "", index.to_string().as_bytes())
        };
        write_index(layout, &[(0..5).fold(image.clone(), nest)]);
        assert_fails(store.import(layout, None).await, InvalidArgument, "more than 4 deep");
        write_index(layout, &vec![image.clone(); 257]);
        assert_fails(store.import(layout, None).await, InvalidArgument, "over 256 images");
        let many =
            (0..=20_000).fold(tar(), |archive, number| archive.file(&format!("{number}"), ""));
        fs::write("many.tar", many.0).unwrap();
        assert_fails(
            store.import(Path::new("many.tar"), None).await,
            InvalidArgument,
            "20,000 files",
        );
        assert_store_is_empty();
        write_index(layout, &[(0..4).fold(image, nest)]);
        store.import(layout, None).await.unwrap();
    });
}
