//! Holds places for the sandboxes that are being made, so that no burst gets past a quota.

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use crate::{
    error::{Answer, ApiError},
    lock,
    routes::Routes,
    tokens::random,
};

/// Tickets, with their namespaces.
#[derive(Default)]
pub(crate) struct Quota(Mutex<HashMap<u64, String>>);

/// Hold it until the sandbox has its route.
pub(crate) struct Place<'a> {
    quota: &'a Quota,
    pub(crate) ticket: u64,
}

impl Quota {
    pub(crate) fn reserve(
        &self,
        routes: &Routes,
        namespace: &str,
        max: usize,
    ) -> Answer<Place<'_>> {
        let (ticket, mut held) = (u64::from_ne_bytes(random()?), lock(&self.0));
        let own = held.iter().filter(|(_, own)| *own == namespace);
        let own: HashSet<_> = own.map(|(ticket, _)| *ticket).collect();
        let routes = routes.in_namespace(namespace).into_iter();
        if own.len() + routes.filter(|route| !own.contains(&route.profile.ticket)).count() >= max {
            return Err(ApiError::over_limit(format_args!(
                "namespace {namespace} has reached its quota of {max} sandboxes, paused ones \
                 included; kill some"
            )));
        }
        held.insert(ticket, namespace.to_owned());
        Ok(Place { quota: self, ticket })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.quota.0).remove(&self.ticket);
    }
}
