//! Tokio's `watch`, but receivers are woken in the order in which they began to wait.

use std::{ops::Deref, sync::Arc};

use tokio::sync::{
    Notify,
    watch::{self, Ref, error::RecvError},
};

/// Makes a channel.
pub fn channel<T>(value: T) -> (Sender<T>, Receiver<T>) {
    let sender = Sender::new(value);
    let receiver = sender.subscribe();
    (sender, receiver)
}

/// The end that changes the value.
#[derive(Debug, Default)]
pub struct Sender<T> {
    value: watch::Sender<T>,
    /// Is dropped after `value`, so that those whom it wakes find the channel closed.
    bell: Bell,
}

#[derive(Debug, Default)]
struct Bell(Arc<Notify>);

impl Drop for Bell {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}

#[allow(missing_docs, reason = "they are tokio's")]
impl<T> Sender<T> {
    pub fn new(value: T) -> Self {
        Self { value: watch::Sender::new(value), bell: Bell::default() }
    }

    pub fn subscribe(&self) -> Receiver<T> {
        Receiver { value: self.value.subscribe(), bell: self.bell.0.clone() }
    }

    pub fn borrow(&self) -> Ref<'_, T> {
        self.value.borrow()
    }

    pub fn receiver_count(&self) -> usize {
        self.value.receiver_count()
    }

    pub fn send_modify(&self, modify: impl FnOnce(&mut T)) {
        self.value.send_modify(modify);
        self.bell.0.notify_waiters();
    }

    pub fn send_replace(&self, mut value: T) -> T {
        self.send_modify(|held| std::mem::swap(held, &mut value));
        value
    }
}

/// An end that reads the value.
#[derive(Clone, Debug)]
pub struct Receiver<T> {
    value: watch::Receiver<T>,
    bell: Arc<Notify>,
}

#[allow(missing_docs, reason = "they are tokio's")]
impl<T> Receiver<T> {
    pub fn borrow(&self) -> Ref<'_, T> {
        self.value.borrow()
    }

    pub fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.value.borrow_and_update()
    }

    pub async fn changed(&mut self) -> Result<(), RecvError> {
        loop {
            let rung = self.bell.notified();
            if self.value.borrow_and_update().has_changed() {
                return Ok(());
            }
            self.value.has_changed()?;
            rung.await;
        }
    }

    pub async fn wait_for(
        &mut self,
        mut holds: impl FnMut(&T) -> bool,
    ) -> Result<Ref<'_, T>, RecvError> {
        while !holds(self.borrow_and_update().deref()) {
            self.changed().await?;
        }
        Ok(self.borrow())
    }
}
