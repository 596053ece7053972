//! Hands the connections that the network diverts to the egress proxy, with what that needs to know
//! of their sandboxes.

use std::sync::{Arc, Weak};

use cubelet_egress::{Caller, Proxy};
use cubelet_sandbox_core::{
    Sandbox, SandboxId,
    adapter::{Intercepted, Interceptor, Observation, ObservationKind},
    audit::{AuditEntry, AuditNetwork},
};
use tokio::net::TcpStream;

use crate::{Handle, ObjectRegistry, SandboxIndex, Tasks, audit::AuditLog, throttle::Purpose};

pub(crate) struct Egress {
    pub(crate) proxy: Arc<Proxy>,
    /// Weak, since the sandboxes' workflows hold the network, which holds this.
    pub(crate) sandboxes: Weak<SandboxIndex>,
    pub(crate) objects: Weak<ObjectRegistry>,
    pub(crate) audit: Weak<AuditLog>,
    pub(crate) tasks: Tasks,
}

struct SandboxCaller {
    owner: Handle,
    objects: Arc<ObjectRegistry>,
    audit: Arc<AuditLog>,
}

impl Egress {
    fn caller(&self, id: SandboxId) -> Option<SandboxCaller> {
        Some(SandboxCaller {
            owner: self.sandboxes.upgrade()?.owner(id)?,
            objects: self.objects.upgrade()?,
            audit: self.audit.upgrade()?,
        })
    }
}

impl Interceptor for Egress {
    fn serve(&self, Intercepted { sandbox, stream, destination, route, .. }: Intercepted) {
        let (Some(caller), Ok(stream)) = (self.caller(sandbox), TcpStream::from_std(stream)) else {
            return;
        };
        let stream = caller.owner.throttle(stream, Purpose::Egress, None);
        let (serve, tasks) = (
            self.proxy.clone().serve(stream, destination, route, Arc::new(caller)),
            self.tasks.clone(),
        );
        self.tasks.spawn(async move { tasks.unless_stopped(serve).await });
    }

    fn observe(&self, sandbox: SandboxId, observation: Observation) {
        if let Some(caller) = self.caller(sandbox) {
            caller.observe(observation);
        }
    }
}

impl Caller for SandboxCaller {
    fn sandbox(&self) -> Arc<Sandbox> {
        self.owner.sandbox()
    }

    fn secret(&self, name: &str) -> Option<Vec<u8>> {
        self.objects.egress_secret(&self.owner.sandbox().metadata.namespace, name)
    }

    fn observe(&self, Observation { kind, host, port, is_allowed, rule, .. }: Observation) {
        let network = AuditNetwork::new(host, port.unwrap_or_default(), is_allowed, rule);
        let entry = match kind {
            ObservationKind::Lookup => AuditEntry::lookup(network),
            ObservationKind::Connection => AuditEntry::connection(network),
            ObservationKind::Secret(name) => AuditEntry::secret(&name, network),
        };
        self.audit.record_about(&self.owner.sandbox().metadata, entry);
    }
}
