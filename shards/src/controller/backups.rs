//! The catalog's note of the last backup, by which an alert can tell that they have stopped.

use std::rc::Rc;

use millrace_state::LaneId;
use millrace_state::catalog::CatalogEntry;
use serde::{Deserialize, Serialize};

use super::commit;
use crate::Shard;
use crate::cluster::{Call, Op};
use crate::mesh::Responder;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NoteBackup {
    pub taken_ms: i64,
}

impl Call for NoteBackup {
    const OP: Op = Op::NoteBackup;
    type Reply = ();

    fn serve(self, shard: &Rc<Shard>, _: LaneId, responder: Responder<()>) {
        let (leader, Self { taken_ms }) = (shard.controller().leader(), self);
        shard.host.spawn(Box::pin(async move {
            let noted = async { commit(&*leader?, &CatalogEntry::Backup { taken_ms }).await };
            responder.send(noted.await);
        }));
    }
}
