//! The Millrace broker as a library: configuration, startup, shutdown, health and metrics.
//!
//! ```no_run
//! use millrace::{Broker, Config};
//!
//! let config: Config = "broker.listen = '127.0.0.1:0'".parse()?;
//! let broker = Broker::start(&config)?;
//! println!("clients connect to {}", broker.addresses().wire);
//! assert!(broker.shutdown().is_complete());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod broker;
mod config;
mod host;
mod http;
mod journal;
pub mod logging;
mod plan;
mod recover;
mod report;
mod status;

pub use broker::{Addresses, Broker, StartError};
pub use config::{Config, ConfigError};
pub use host::prepare_host;
pub use recover::recover;
pub use report::{ComponentReport, ShutdownReport};
