//! Identity tokens: JWT-SVIDs that tell a server which sandbox calls it.

use std::{path::Path, time::SystemTime};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use cubelet_sandbox_core::{Error, Metadata, Result};
use ring::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use serde_json::{Value, json};

use crate::key_file;

const LIFETIME_SECONDS: u64 = 300;

pub(crate) struct Issuer {
    name: String,
    key: EcdsaKeyPair,
    key_id: String,
}

impl Issuer {
    pub(crate) fn open(path: &Path, name: String) -> Result<Self> {
        let der = key_file::open(path, |_| Ok(String::new()))?.0.serialize_der();
        let key =
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &der, &SystemRandom::new());
        let key = key.map_err(|error| key_file::damaged(path, error))?;
        let key_id = BASE64.encode(&digest(&SHA256, key.public_key().as_ref()).as_ref()[..12]);
        Ok(Self { name, key, key_id })
    }

    pub(crate) fn key_set(&self) -> Value {
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        let (x, y) = (BASE64.encode(x), BASE64.encode(y));
        json!({"keys": [{"kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig", "kid": self.key_id, "x": x, "y": y}]})
    }

    pub(crate) fn token(&self, sandbox: &Metadata, audience: &str) -> Result<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_err(Error::internal)?.as_secs();
        let domain = self.name.rsplit("://").next().and_then(|rest| rest.split([':', '/']).next());
        let (domain, Metadata { namespace, uid, .. }) = (domain.unwrap_or_default(), sandbox);
        let header = json!({"alg": "ES256", "typ": "JWT", "kid": self.key_id});
        let claims = json!({
            "iss": self.name,
            "sub": format!("spiffe://{domain}/ns/{namespace}/sandbox/{uid}"),
            "aud": audience,
            "iat": now,
            "exp": now + LIFETIME_SECONDS,
        });
        let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature =
            self.key.sign(&SystemRandom::new(), signed.as_bytes()).map_err(Error::internal)?;
        Ok(format!("{signed}.{}", BASE64.encode(signature)))
    }
}
