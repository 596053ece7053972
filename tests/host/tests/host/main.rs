//! The throw-away host and the leak check, on the real kernel.

mod inside;
