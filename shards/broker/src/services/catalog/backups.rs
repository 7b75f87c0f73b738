//! The catalog's note of the last backup, by which an alert can tell that they have stopped.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::LaneId;
use millrace_state::catalog::CatalogEntry;
use serde::{Deserialize, Serialize};

use super::controller::{Controller, commit};
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct NoteBackup {
    pub taken_ms: i64,
}

impl Call for NoteBackup {
    const OP: Op = Op(35);
    const IS_FOR_CATALOG: bool = true;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let Self { taken_ms } = self;
        Controller::serve(router, responder, async move |controller| {
            commit(&*controller.leader()?, &CatalogEntry::Backup { taken_ms }).await
        });
    }
}
