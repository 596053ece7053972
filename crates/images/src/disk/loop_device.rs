//! Loop devices that detach themselves once nothing has them open or mounted.

#![allow(unsafe_code)]

use std::{
    fs::{self, File, TryLockError},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use nix::errno::Errno;

const AUTOCLEAR: u32 = 4;
/// Else each page would be cached twice. The kernel ignores it where it cannot work.
const DIRECT_IO: u32 = 16;
/// How long a device that is detaching, or others who want the same free one, may hold us up.
const PATIENCE: Duration = Duration::from_secs(10);

/// The kernel's `loop_info64`.
#[repr(C)]
struct Info {
    file_device: u64,
    file_inode: u64,
    _geometry: [u64; 3],
    _number_and_encryption: [u32; 3],
    flags: u32,
    _names_and_keys: [u64; 22],
}

/// The kernel's `loop_config`.
#[repr(C)]
struct Config {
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

mod ioctl {
    nix::ioctl_read_bad!(get_status, 0x4c05, super::Info);
    nix::ioctl_write_ptr_bad!(configure, 0x4c0a, super::Config);
    nix::ioctl_none_bad!(get_free, 0x4c82);
}

/// A loop device, which stays attached at least as long as this lives.
pub(super) struct LoopDevice {
    pub(super) path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// The one device of a file: two mounts through two devices would ruin its filesystem. It may
    /// have one already, which an earlier process mounted in another namespace.
    pub(super) fn of(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let start = Instant::now();
        loop {
            // A device keeps the open file, and so its lock.
            let device = match file.try_lock() {
                Ok(()) => Self::attach(&file).context(|| "cannot get a loop device")?,
                Err(TryLockError::WouldBlock) => Self::find(&file)?,
                Err(TryLockError::Error(error)) => return Err(error.into()),
            };
            match device {
                Some(device) => return Ok(device),
                None if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(2)),
                None => return Err(Error::new(ErrorKind::Unavailable, "its loop device is busy")),
            }
        }
    }

    /// Answers with none if somebody else took the free device first.
    fn attach(file: &File) -> Result<Option<Self>> {
        let open = |path: &Path| match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::new(
                ErrorKind::FailedPrecondition,
                format_args!(
                    "there is no {}: run `modprobe loop`, with the machine's own /dev",
                    path.display()
                ),
            )),
            opened => opened.context(|| path.display().to_string()),
        };
        let control = open(Path::new("/dev/loop-control"))?;
        // SAFETY: the request takes no argument.
        let number = unsafe { ioctl::get_free(control.as_raw_fd()) }.map_err(io::Error::from)?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = open(&path)?;
        let config = Config {
            file: file.as_raw_fd().unsigned_abs(),
            block_size: 512,
            info: Info { flags: AUTOCLEAR | DIRECT_IO, ..BLANK },
            _reserved: [0; 8],
        };
        // SAFETY: `config` has the layout that the request reads.
        match unsafe { ioctl::configure(device.as_raw_fd(), &config) } {
            Ok(_) => Ok(Some(Self { path, _open: device })),
            Err(Errno::EBUSY) => Ok(None),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    fn find(file: &File) -> Result<Option<Self>> {
        let wanted = file.metadata()?;
        let backed_by_it = |entry: fs::DirEntry| {
            let path = Path::new("/dev").join(entry.file_name());
            let device = File::open(&path).ok()?;
            let mut info = BLANK;
            // SAFETY: `info` has the layout that the request writes.
            unsafe { ioctl::get_status(device.as_raw_fd(), &mut info) }.ok()?;
            let is_it = (info.file_device, info.file_inode) == (wanted.dev(), wanted.ino());
            is_it.then_some(Self { path, _open: device })
        };
        let devices = fs::read_dir("/sys/block").context(|| "cannot list /sys/block")?.flatten();
        Ok(devices.filter(|entry| entry.path().join("loop").exists()).find_map(backed_by_it))
    }
}
