//! What backs a sandbox's volumes.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Error, Quantity, Result, Sandbox,
    adapter::{Mount, MountSource},
    machine::Outcome,
    spec::{Container, Medium, VolumeSource},
};

use super::Workflows;
use crate::{blocking, layout::make_private_dir};

impl Workflows {
    pub(super) async fn make_volumes(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (sandbox, layout) = (sandbox.clone(), self.layout.clone());
        blocking(move || {
            for volume in &sandbox.spec.volumes {
                match &volume.source {
                    VolumeSource::HostPath(host) => match fs::metadata(&host.path) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {
                            let path = host.path.display();
                            return Err(Error::invalid(format_args!(
                                "cannot mount {path}: it does not exist; make it first"
                            )));
                        }
                        found => drop(
                            found.context(|| format!("cannot mount {}", host.path.display()))?,
                        ),
                    },
                    _ => {
                        let path = layout.volume(&volume.name);
                        make_private_dir(&path)?;
                        fs::set_permissions(&path, Permissions::from_mode(0o777))?;
                    }
                }
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn volume_mounts(
        &self,
        sandbox: &Arc<Sandbox>,
        container: &Container,
    ) -> Result<Vec<Mount>> {
        let mounts = container.volume_mounts.iter().filter_map(|mount| {
            let volume = sandbox.spec.volumes.iter().find(|volume| volume.name == mount.name)?;
            let source = match &volume.source {
                VolumeSource::HostPath(host) => MountSource::Host(host.path.clone()),
                VolumeSource::EmptyDir(dir) if dir.medium == Medium::Memory => {
                    MountSource::Memory {
                        name: volume.name.clone(),
                        bytes: dir.size_limit.as_ref().map(Quantity::units),
                    }
                }
                _ => MountSource::Host(self.layout.volume(&volume.name)),
            };
            Some(Mount::new(source, &mount.mount_path, mount.read_only))
        });
        Ok(mounts.collect())
    }

    pub(super) async fn measure(&self, _: &Sandbox) -> Result<Outcome> {
        Ok(Outcome::Done)
    }
}
