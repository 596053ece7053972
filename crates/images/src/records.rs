//! The files that say which images there are. One file per image and per name, so that each change
//! is one rename, and a removal needs no space.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, Timestamp, adapter::ImageConfig};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::digest::Digest;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ImageRecord {
    pub(crate) id: Digest,
    pub(crate) added_at: Timestamp,
    pub(crate) config: ImageConfig,
    /// Lowest first.
    pub(crate) layers: Vec<LayerRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LayerRecord {
    pub(crate) dir: String,
    pub(crate) diff_id: Digest,
    pub(crate) size_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NameRecord {
    pub(crate) name: String,
    pub(crate) image: Digest,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

/// A directory of records.
pub(crate) struct Records {
    pub(crate) dir: PathBuf,
    pub(crate) scratch: PathBuf,
}

impl Records {
    fn path(&self, key: &Digest) -> PathBuf {
        self.dir.join(format!("{}.json", key.hex()))
    }

    /// Every record, or why it is damaged. One from a later version fails the whole.
    pub(crate) fn read_all<T: DeserializeOwned>(&self) -> Result<Vec<Result<T>>> {
        let listing = || format!("cannot list {}", self.dir.display());
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.dir).context(listing)? {
            let path = entry.context(listing)?.path();
            let reading = || format!("cannot read {}", path.display());
            let bytes = fs::read(&path).context(reading)?;
            if let Ok(Versioned { version, record: Anything {} }) = serde_json::from_slice(&bytes)
                && version > VERSION
            {
                let why = format!("{}: a newer Cubelet wrote it; upgrade this one", reading());
                return Err(Error::new(ErrorKind::FailedPrecondition, why));
            }
            let record = serde_json::from_slice::<Versioned<T>>(&bytes).map_err(Error::internal);
            records.push(record.map(|versioned| versioned.record).context(reading));
        }
        Ok(records)
    }

    pub(crate) fn write(&self, key: &Digest, record: &impl Serialize) -> Result<()> {
        let path = self.path(key);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.scratch)?;
            file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, record })?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            sync(&self.dir)
        };
        write().context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn delete(&self, key: &Digest) -> Result<()> {
        let path = self.path(key);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => sync(&self.dir),
        }
        .context(|| format!("cannot remove {}", path.display()))
    }
}

#[derive(Deserialize)]
struct Anything {}

fn sync(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}
