//! Calls of the `Claims` service.

use cubelet_engine::Claimed;
use cubelet_sandbox_core::{Result, object::ClaimSpec};

use super::{Client, read, streams::answer};
use crate::{
    convert::Wire,
    wire::{self, claims_client::ClaimsClient},
};

impl Client {
    /// Takes ready sandboxes out of a warm set, and answers once they are durably the caller's: all
    /// that were asked for, or none.
    pub async fn claim(&self, namespace: &str, spec: ClaimSpec) -> Result<Claimed> {
        let request = wire::ClaimRequest { namespace: namespace.to_owned(), spec: spec.to_wire() };
        read(answer(stub!(self, ClaimsClient).claim(request).await)?)
    }
}
