//! Hands each request to its service.

use std::convert::Infallible;

use cubelet_sandbox_core::{Error, Result};
use cubelet_service::MAX_APPLY_BYTES;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::body::Incoming;
use tonic::{Status, body::Body, codegen::Service, server::NamedService};
use tonic_health::{ServingStatus, server::HealthReporter};
use tonic_reflection::server::Builder as Reflection;

use super::handler::Handler;
use crate::{
    limits::{FRAMING, MAX_MESSAGE},
    wire::{
        self, artifacts_server::ArtifactsServer, audit_server::AuditServer,
        builds_server::BuildsServer, claims_server::ClaimsServer, cleanup_server::CleanupServer,
        images_server::ImagesServer, objects_server::ObjectsServer, ports_server::PortsServer,
        sandboxes_server::SandboxesServer, snapshots_server::SnapshotsServer,
        usage_server::UsageServer,
    },
};

pub(super) type Answer = BoxFuture<'static, Response<Body>>;

struct Route {
    service: &'static str,
    call: Box<dyn Fn(Request<Incoming>) -> Answer + Send + Sync>,
}

impl Route {
    /// Generated services are always ready, so `poll_ready` is not asked.
    fn new<S>(service: S) -> Self
    where
        S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send,
    {
        let call = move |request| service.clone().call(request).map(|Ok(answer)| answer).boxed();
        Self { service: S::NAME, call: Box::new(call) }
    }
}

pub(super) struct Router {
    routes: Vec<Route>,
    health: HealthReporter,
}

impl Router {
    pub(super) async fn new(handler: Handler) -> Result<Self> {
        let (health, health_service) = tonic_health::server::health_reporter();
        let reflection = || {
            Reflection::configure()
                .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        macro_rules! route {
            ($server:ident, $max_request:expr) => {
                Route::new($server::new(handler.clone()).max_decoding_message_size($max_request))
            };
        }
        let routes = vec![
            route!(ArtifactsServer, MAX_MESSAGE),
            route!(AuditServer, MAX_MESSAGE),
            route!(BuildsServer, MAX_MESSAGE),
            route!(ClaimsServer, MAX_MESSAGE),
            route!(CleanupServer, MAX_MESSAGE),
            route!(ImagesServer, MAX_MESSAGE),
            route!(ObjectsServer, MAX_APPLY_BYTES + FRAMING),
            route!(PortsServer, MAX_MESSAGE),
            route!(SandboxesServer, MAX_MESSAGE),
            route!(SnapshotsServer, MAX_MESSAGE),
            route!(UsageServer, MAX_MESSAGE),
            Route::new(health_service),
            Route::new(reflection().build_v1().map_err(Error::internal)?),
            Route::new(reflection().build_v1alpha().map_err(Error::internal)?),
        ];
        let router = Self { routes, health };
        router.report(ServingStatus::Serving).await;
        Ok(router)
    }

    pub(super) fn route(&self, request: Request<Incoming>) -> Answer {
        let service = request.uri().path().split('/').nth(1);
        match self.routes.iter().find(|route| Some(route.service) == service) {
            Some(route) => (route.call)(request),
            None => async { Status::unimplemented("no such service").into_http() }.boxed(),
        }
    }

    pub(super) async fn report(&self, status: ServingStatus) {
        // The empty name stands for the whole server.
        for service in self.routes.iter().map(|route| route.service).chain([""]) {
            self.health.set_service_status(service, status).await;
        }
    }
}
