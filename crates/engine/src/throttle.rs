//! Paces the connections that are relayed for a sandbox by its CPU limit, by the same rule as its commands' output.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use cubelet_events::pacing::{CpuBudget, Pacer, relay_cost};
use futures_util::future::{BoxFuture, FutureExt, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::activity::OpenCall;

/// Reads the sandbox's CPU limit and use. `None` is no limit.
pub(crate) type ReadBudget = Arc<dyn Fn() -> BoxFuture<'static, Option<CpuBudget>> + Send + Sync>;

/// The kinds of connection. Each is paced apart, so that none slows another down.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Owner,
    Visitor,
    Egress,
}

/// Charges the data of some connections to one sandbox, and makes them wait while it is in debt.
pub(crate) struct Throttle {
    pacer: Mutex<Pacer>,
    /// The connections share one wait, so that their number adds no reads of the cgroup.
    wait: Mutex<Option<WeakShared<BoxFuture<'static, ()>>>>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { pacer: Pacer::new(Instant::now()).into(), wait: Mutex::default() }
    }
}

impl Throttle {
    pub(crate) fn wrap(
        self: Arc<Self>,
        inner: TcpStream,
        budget: ReadBudget,
        call: Option<OpenCall>,
    ) -> Throttled {
        Throttled { inner, throttle: self, budget, wait: None, _call: call }
    }

    /// The wait until the debt is paid. `None` if data may pass now.
    fn join_wait(self: &Arc<Self>, budget: &ReadBudget) -> Option<Shared<BoxFuture<'static, ()>>> {
        self.pacer.lock().is_in_debt().then_some(())?;
        let mut current = self.wait.lock();
        let wait = current.as_ref().and_then(WeakShared::upgrade).filter(|it| it.peek().is_none());
        let wait = wait.unwrap_or_else(|| self.clone().pay_debt(budget.clone()).boxed().shared());
        *current = wait.downgrade();
        Some(wait)
    }

    async fn pay_debt(self: Arc<Self>, budget: ReadBudget) {
        loop {
            let budget = budget().await;
            let Some(time) = self.pacer.lock().delay(Instant::now(), || budget) else { return };
            tokio::time::sleep(time.saturating_duration_since(Instant::now())).await;
        }
    }
}

pub(crate) struct Throttled {
    inner: TcpStream,
    throttle: Arc<Throttle>,
    budget: ReadBudget,
    wait: Option<Shared<BoxFuture<'static, ()>>>,
    _call: Option<OpenCall>,
}

type Transferred = Poll<io::Result<usize>>;

impl Throttled {
    /// Waits for the throttle, and then charges it the bytes that `transfer` moves.
    fn poll_paced(
        &mut self,
        cx: &mut Context<'_>,
        transfer: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Transferred,
    ) -> Transferred {
        self.wait = self.wait.take().or_else(|| self.throttle.join_wait(&self.budget));
        if let Some(wait) = &mut self.wait {
            ready!(wait.poll_unpin(cx));
            self.wait = None;
        }
        let bytes = ready!(transfer(Pin::new(&mut self.inner), cx))?;
        self.throttle.pacer.lock().charge(relay_cost(bytes));
        Poll::Ready(Ok(bytes))
    }
}

impl AsyncRead for Throttled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = self.poll_paced(cx, |inner, cx| {
            inner.poll_read(cx, buffer).map_ok(|()| buffer.filled().len() - before)
        });
        read.map_ok(drop)
    }
}

impl AsyncWrite for Throttled {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Transferred {
        self.poll_paced(cx, |inner, cx| inner.poll_write(cx, data))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Transferred {
        self.poll_paced(cx, |inner, cx| inner.poll_write_vectored(cx, data))
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
