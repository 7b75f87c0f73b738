//! The protocols that the load generator speaks.

pub(super) mod cursors;
mod kafka;
pub(super) mod queue;
pub(super) mod traits;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use self::traits::Protocol;
use super::args::{Plan, ProtocolName};
use crate::cli::bench::error::BenchError;

pub(super) fn for_plan(
    plan: &Arc<Plan>,
    server: SocketAddr,
    interrupted: &Arc<AtomicBool>,
) -> Result<Arc<dyn Protocol>, BenchError> {
    Ok(match plan.args.protocol {
        ProtocolName::Wire => Arc::new(wire::Wire {
            plan: plan.clone(),
            server,
        }),
        ProtocolName::Kafka => Arc::new(kafka::Kafka::new(plan, server, interrupted)?),
    })
}
