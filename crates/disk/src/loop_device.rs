//! Loop devices that detach themselves once nothing has them open or mounted.

#![allow(unsafe_code)]

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata, TryLockError},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, symlink},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use nix::errno::Errno;
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

const AUTOCLEAR: u32 = 4;
/// Without direct I/O each page is cached twice. The kernel ignores the flag where it cannot work.
const DIRECT_IO: u32 = 16;
/// How long to wait for a device that is detaching, or for rivals for the same free device.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
/// Where an ext4 superblock has the logarithm of its block size in KiB.
const BLOCK_SIZE_OFFSET: u64 = 1024 + 24;

/// The kernel offers the same free device to all who ask, until one has taken it.
static ATTACHING: Mutex<()> = Mutex::new(());

/// The kernel's `loop_info64`.
#[repr(C)]
pub(crate) struct Info {
    file_device: u64,
    file_inode: u64,
    _geometry: [u64; 3],
    _number_and_encryption: [u32; 3],
    flags: u32,
    _names_and_keys: [u64; 22],
}

/// The kernel's `loop_config`.
#[repr(C)]
pub(crate) struct Config {
    file: u32,
    block_size: u32,
    info: Info,
    _reserved: [u64; 8],
}

const _: () = assert!(size_of::<Info>() == 232 && size_of::<Config>() == 304);

const BLANK: Info = Info {
    file_device: 0,
    file_inode: 0,
    _geometry: [0; 3],
    _number_and_encryption: [0; 3],
    flags: 0,
    _names_and_keys: [0; 22],
};

nix::ioctl_read_bad!(get_status, 0x4c05, Info);
nix::ioctl_write_ptr_bad!(configure, 0x4c0a, Config);
nix::ioctl_none_bad!(get_free, 0x4c82);

/// A loop device, which stays attached at least as long as this lives.
pub(crate) struct LoopDevice {
    path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// Finds or attaches the only loop device of a file: mounts through two devices would corrupt
    /// its filesystem. Containers may keep an earlier device attached. `link` is pointed at the
    /// device. `prepare` gets the file if it has no device yet.
    pub(crate) fn of(
        path: &Path,
        link: &Path,
        prepare: impl Fn(&File) -> io::Result<()>,
    ) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let (identity, start) = (file.metadata()?, Instant::now());
        let device = loop {
            // A device keeps the open file, and so its lock.
            let device = match file.try_lock() {
                Ok(()) => {
                    prepare(&file)?;
                    Self::attach(&file).context(|| "cannot get a loop device")?
                }
                Err(TryLockError::WouldBlock) => match Self::backed_by(link, &identity) {
                    Some(linked) => return Ok(linked),
                    None => Self::search(&identity)?,
                },
                Err(TryLockError::Error(error)) => return Err(error.into()),
            };
            match device {
                Some(device) => break device,
                None if start.elapsed() < ATTACH_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                None => return Err(Error::new(ErrorKind::Unavailable, "its loop device is busy")),
            }
        };
        cubelet_tree::remove(link)?;
        symlink(&device.path, link)?;
        Ok(device)
    }

    /// Opens the device at `path`, or that a link there leads to, if `file` is its backing file.
    pub(crate) fn backed_by(path: &Path, file: &Metadata) -> Option<Self> {
        let path = path.read_link().unwrap_or_else(|_| path.to_owned());
        let (device, mut info) = (File::open(&path).ok()?, BLANK);
        // SAFETY: `info` has the layout that the request writes.
        unsafe { get_status(device.as_raw_fd(), &mut info) }.ok()?;
        let is_it = (info.file_device, info.file_inode) == (file.dev(), file.ino());
        is_it.then_some(Self { path, _open: device })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The device's name in `/sys`.
    pub(crate) fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// Returns `None` if another program took the free device first.
    fn attach(file: &File) -> Result<Option<Self>> {
        // Direct I/O needs blocks as large as those of the machine's own disk, which may be 4 KiB.
        let mut logarithm = [0];
        file.read_exact_at(&mut logarithm, BLOCK_SIZE_OFFSET)?;
        let config = Config {
            file: file.as_raw_fd().unsigned_abs(),
            block_size: 1024 << logarithm[0].min(2),
            info: Info { flags: AUTOCLEAR | DIRECT_IO, ..BLANK },
            _reserved: [0; 8],
        };
        let control = File::open("/dev/loop-control").map_err(|error| {
            let why = format_args!("cannot open /dev/loop-control ({error}): run `modprobe loop`");
            Error::precondition(why)
        })?;
        let _alone = ATTACHING.lock();
        // SAFETY: the request takes no argument.
        let number = unsafe { get_free(control.as_raw_fd()) }.map_err(io::Error::from)?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        if !path.exists() {
            make_node(&path, number).context(|| format!("cannot make {}", path.display()))?;
        }
        let device = File::options().read(true).write(true).open(&path);
        let device = device.context(|| path.display().to_string())?;
        // SAFETY: `config` has the layout that the request reads.
        match unsafe { configure(device.as_raw_fd(), &config) } {
            Ok(_) => Ok(Some(Self { path, _open: device })),
            Err(Errno::EBUSY) => Ok(None),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    fn search(file: &Metadata) -> Result<Option<Self>> {
        let devices = fs::read_dir("/sys/block").context(|| "cannot list /sys/block")?.flatten();
        let mut attached = devices.filter(|entry| entry.path().join("loop").exists());
        Ok(attached
            .find_map(|entry| Self::backed_by(&Path::new("/dev").join(entry.file_name()), file)))
    }
}

/// A container's `/dev` has only the devices that were there when it started.
fn make_node(path: &Path, number: i32) -> io::Result<()> {
    let numbers = fs::read_to_string(format!("/sys/block/loop{number}/dev"))?;
    let parse = |(major, minor): (&str, &str)| major.parse().ok().zip(minor.parse().ok());
    let (major, minor) = numbers.trim().split_once(':').and_then(parse).ok_or(Errno::ENODEV)?;
    Ok(mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, makedev(major, minor))?)
}
