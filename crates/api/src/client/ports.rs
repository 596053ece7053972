//! Calls of the `Ports` service.

use cubelet_engine::SandboxRef;
use cubelet_sandbox_core::{
    Result,
    adapter::{ByteStream, Input},
};

use super::{Client, names, streams};
use crate::wire::{
    ForwardRequest, ForwardResponse, ForwardStart, forward_request::Message,
    ports_client::PortsClient,
};

impl Client {
    /// Connects to a port of a sandbox, as [`cubelet_engine::Engine::connect`] does. Dropping the
    /// input ends what is sent; dropping the output hangs up.
    pub async fn forward(
        &self,
        target: &SandboxRef,
        port: u16,
    ) -> Result<(Box<dyn Input>, ByteStream)> {
        let (namespace, name) = names(target);
        let start = Message::Start(ForwardStart { namespace, name, port: port.into() });
        let (requests, input, call) =
            streams::requests(ForwardRequest { message: Some(start) }, |data| ForwardRequest {
                message: Some(Message::Data(data)),
            });
        let response = stub!(self, PortsClient).forward(requests).await;
        let output = streams::answers(response, move |ForwardResponse { data }| {
            let _open_while_this_is_read = &call;
            Ok(data)
        })?;
        Ok((Box::new(input), output))
    }
}
