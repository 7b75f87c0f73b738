//! The catalog's note of the last backup, by which an alert can tell that they have stopped.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::LaneId;
use millrace_state::catalog::CatalogEntry;
use serde::{Deserialize, Serialize};

use super::commit;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct NoteBackup {
    pub taken_ms: i64,
}

impl Call for NoteBackup {
    const OP: Op = Op(35);
    const IS_FOR_CATALOG: bool = true;
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let (leader, Self { taken_ms }) = (shard.controller().leader(), self);
        shard.host.spawn(Box::pin(async move {
            let noted = async { commit(&*leader?, &CatalogEntry::Backup { taken_ms }).await };
            responder.send(noted.await);
        }));
    }
}
