//! What the tests share.

pub(crate) mod image;
pub(crate) mod registry;
pub(crate) mod sandbox;
pub(crate) mod server;

use std::{
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use cubelet_images::{ImageStore, Settings};
pub(crate) use cubelet_sandbox_core::adapter::{
    Disks, Images, RootFilesystems, Snapshots, StorageGc,
};
use cubelet_sandbox_core::{
    ErrorKind, Result, SandboxId,
    adapter::{Attempt, Image, PullContext, RootFs, Unlimited},
    spec::PullPolicy,
};
use cubelet_test_host::{isolated, require, sh};
use nix::mount::{MsFlags, mount};

use self::image::TestImage;

const AS_THE_RUNTIME: &str = "index=on,xino=on,metacopy=off,redirect_dir=on,volatile";
const ONLY_PULL: &str = "CUBELET_TEST_ONLY_PULL";

/// Runs a test on a throw-away host, with its scratch directory as the working directory.
pub(crate) fn on_host(test: impl AsyncFnOnce()) {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    if let Ok(reference) = std::env::var(ONLY_PULL) {
        return runtime().block_on(async {
            let store = ImageStore::open(Path::new("store"), Settings::default()).await.unwrap();
            pull(&store, &reference).await.unwrap();
        });
    }
    isolated(|scratch| {
        std::env::set_current_dir(scratch).unwrap();
        runtime().block_on(test());
    });
}

/// Pulls with the default settings and only these variables. An environment belongs to a whole
/// process, so the current test is run again, with one pull in place of its body.
pub(crate) fn pull_in_environment(reference: &str, variables: &[(&str, &str)]) {
    let mut test = std::process::Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", std::thread::current().name().unwrap()]).env_clear();
    let output = test.env(ONLY_PULL, reference).envs(variables.iter().copied()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed"), "{said}");
}

/// Settings that take nothing from the environment.
pub(crate) fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.docker_config = Some("docker.json".into());
    settings.proxy = Some(String::new());
    settings.no_proxy = Some(String::new());
    settings.connect_timeout_seconds = 120;
    settings.stall_timeout_seconds = 120;
    settings
}

pub(crate) async fn open_with(change: impl FnOnce(&mut Settings)) -> ImageStore {
    let mut settings = settings();
    change(&mut settings);
    ImageStore::open(Path::new("store"), settings).await.unwrap()
}

pub(crate) async fn open() -> ImageStore {
    open_with(|_| {}).await
}

pub(crate) async fn acquire(
    store: &ImageStore,
    reference: &str,
    policy: PullPolicy,
    holder: Option<SandboxId>,
) -> Result<Image> {
    store.acquire(&reference.into(), policy, holder, Arc::new(drop), &PullContext::default()).await
}

pub(crate) async fn pull(store: &ImageStore, reference: &str) -> Result<Image> {
    acquire(store, reference, PullPolicy::Always, None).await
}

pub(crate) async fn find(store: &ImageStore, reference: &str) -> Result<Image> {
    acquire(store, reference, PullPolicy::Never, None).await
}

pub(crate) async fn import(store: &ImageStore, image: &TestImage, name: &str) -> Result<Image> {
    let layout = tempfile::tempdir_in(".").unwrap();
    image.write_layout(layout.path());
    Ok(import_path(store, layout.path(), Some(name)).await?.remove(0))
}

pub(crate) async fn import_path(
    store: &ImageStore,
    path: impl AsRef<Path>,
    name: Option<&str>,
) -> Result<Vec<Image>> {
    store.import(path.as_ref(), name.map(Into::into).as_ref(), Arc::new(Unlimited)).await
}

pub(crate) async fn remove(store: &ImageStore, reference: &str) -> Result<()> {
    store.remove(&reference.into()).await
}

pub(crate) async fn capture(
    store: &ImageStore,
    source: &Attempt,
    snapshot: SandboxId,
) -> Result<()> {
    store.capture_snapshot(source, snapshot, &[], Arc::new(Unlimited)).await
}

/// The first container of a new sandbox.
pub(crate) fn container() -> Attempt {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let sandbox = SandboxId::from_bits(NEXT.fetch_add(1, Ordering::Relaxed));
    Attempt { sandbox, container: "main".into(), number: 0 }
}

/// Mounts a root filesystem. Layers go by their names alone, as 127 of them must.
pub(crate) fn mount_rootfs(rootfs: &RootFs) -> PathBuf {
    let root = tempfile::tempdir_in(".").unwrap().keep().canonicalize().unwrap();
    let scratch = std::env::current_dir().unwrap();
    for overlay in &rootfs.overlays {
        let parent = scratch.join("store/layers");
        let names = (overlay.lower.iter())
            .map(|dir| dir.strip_prefix(&parent).unwrap_or(dir).to_str().unwrap());
        let (upper, work) = (overlay.upper.display(), overlay.work.display());
        let lower = names.collect::<Vec<_>>().join(":");
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},{AS_THE_RUNTIME}");
        let target = root.join(&overlay.target[1..]);
        std::env::set_current_dir(parent).unwrap();
        mount(Some("overlay"), &target, Some("overlay"), MsFlags::empty(), Some(&*options))
            .unwrap();
    }
    std::env::set_current_dir(scratch).unwrap();
    root
}

pub(crate) async fn mount_image(store: &ImageStore, image: &Image) -> PathBuf {
    mount_rootfs(&store.create_rootfs(&container(), image).await.unwrap())
}

/// Every path below `dir`, sorted, with spaces between.
pub(crate) fn listing(dir: impl AsRef<Path>) -> String {
    let dir = dir.as_ref().display();
    sh(&format!("find {dir} -mindepth 1 -printf '%P\\n' | LC_ALL=C sort | xargs")).trim().into()
}

pub(crate) fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

/// The number of loop devices whose files are below this directory.
pub(crate) fn loop_devices(below: &str) -> usize {
    let here = std::env::current_dir().unwrap().join(below);
    let files = sh("cat /sys/block/loop*/loop/backing_file 2>/dev/null || true");
    files.lines().filter(|file| file.contains(here.to_str().unwrap())).count()
}

/// Gives the store a filesystem of its own.
pub(crate) fn mount_store(kind: &str) {
    let package = match kind {
        "xfs" => "xfsprogs",
        "btrfs" => "btrfs-progs",
        _ => "e2fsprogs",
    };
    require(&format!("mkfs.{kind}"), package);
    sh(&format!("truncate -s 2G disk; mkfs.{kind} -q disk; mkdir store; mount -o loop disk store"));
}

pub(crate) fn layer_count() -> usize {
    fs::read_dir("store/layers").unwrap().count()
}

#[track_caller]
pub(crate) fn assert_store_is_empty() {
    assert_eq!(listing("store"), "disks images layers lock names rootfs snapshots tmp");
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}
