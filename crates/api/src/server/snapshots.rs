//! The `Snapshots` service.

use cubelet_engine::{Engine, SandboxRef};
use cubelet_sandbox_core::object::{Kind, ObjectKey};
use futures_util::TryStreamExt;
use tonic::Request;

use super::{
    objects::manifest,
    streams::{Answers, Closing, Reply, reply},
    trace::note_sandbox,
};
use crate::{
    CloneRequest,
    convert::{Wire, field},
    limits::MAX_MESSAGE,
    status::to_status,
    wire::{
        self,
        snapshots_server::{Snapshots, SnapshotsServer},
    },
};

pub(super) struct SnapshotService {
    engine: Engine,
    closing: Closing,
}

pub(super) fn service(engine: &Engine, closing: &Closing) -> SnapshotsServer<SnapshotService> {
    let service = SnapshotService { engine: engine.clone(), closing: closing.clone() };
    SnapshotsServer::new(service).max_decoding_message_size(MAX_MESSAGE)
}

#[async_trait::async_trait]
impl Snapshots for SnapshotService {
    type ExportSnapshotStream = Answers<wire::ExportSnapshotResponse>;

    async fn create_snapshot(
        &self,
        request: Request<wire::CreateSnapshotRequest>,
    ) -> Reply<wire::Object> {
        let wire::CreateSnapshotRequest { namespace, name, snapshot } = request.into_inner();
        note_sandbox(&name);
        let (target, request) = (SandboxRef::new(namespace, name), field("snapshot", snapshot)?);
        reply(self.engine.snapshot(&target, request).await.map(|snapshot| manifest(&snapshot)))
    }

    async fn create_clone(
        &self,
        request: Request<wire::CreateCloneRequest>,
    ) -> Reply<wire::CreateResponse> {
        let request = CloneRequest::from_wire(request.into_inner())?;
        note_sandbox(&request.name);
        let like_its_source = self.engine.request_from(&request.source).map_err(to_status)?;
        reply(self.engine.create(request.adapt(like_its_source)).await)
    }

    async fn export_snapshot(
        &self,
        request: Request<wire::ExportSnapshotRequest>,
    ) -> Reply<Self::ExportSnapshotStream> {
        let wire::ExportSnapshotRequest { namespace, name, container, image } =
            request.into_inner();
        let key = ObjectKey::new(Kind::Snapshot, &namespace, &name);
        let usual = || format!("localhost/{}:latest", name.to_ascii_lowercase());
        let image = if image.is_empty() { usual() } else { image };
        let archive = self.closing.cut(self.engine.export_snapshot(&key, &container, &image)).await;
        self.closing
            .reply(archive.map_err(to_status)?.map_ok(|data| wire::ExportSnapshotResponse { data }))
    }
}
