//! The Millrace broker as a library: configuration, startup, shutdown, and clients in its process.
//!
//! ```
//! use millrace::Broker;
//! use millrace::client::TopicOptions;
//!
//! let broker = Broker::temporary()?; // or Broker::start(&Config::from_file("millrace.toml")?)
//! let client = broker.client()?;
//! client.create_topic("orders", TopicOptions::new().partitions(4))?;
//! assert_eq!(client.list_topics()?, ["orders"]);
//! assert!(broker.shutdown().is_complete());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod broker;
mod config;
mod effective;
mod embedded;
mod encoding;
mod host;
mod http;
mod listeners;
pub mod logging;
mod offline;
mod plan;
mod report;
mod rotation;
mod shutdown;
mod status;

pub use broker::{Addresses, BoundListener, Broker, StartError};
pub use config::{Config, ConfigError};
#[doc(hidden)]
pub use encoding::{EncodingError, decode_text};
pub use host::prepare_host;
pub use millrace_client as client;
pub use offline::{recover, restore};
pub use report::{ComponentReport, ShutdownReport};
