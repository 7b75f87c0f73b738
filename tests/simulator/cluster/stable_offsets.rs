//! A reader that waits for a transaction's offsets, at a leader whose commit of them is then lost.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::zip;
use millrace_broker::api::{
    AddGroupToTransaction, EndTransaction, FetchOffsets, GroupMember, InitTransactions,
    PendingOffsets, Routing, StageOffsets, TransactionProtocol,
};
use millrace_state::transactions::{Decision, Init, Transactor, TxnError};
use millrace_state::{Error, Placement};

use super::{Cluster, run_with};
use crate::client::{Client, non_member};

/// Of the transaction and of the group, which therefore have one coordinator.
const NAME: &str = "reader";

async fn stage(client: Client, place: Placement) -> Result<Transactor, Error> {
    let init = Init {
        timeout_ms: 60_000,
        current: None,
        epoch_max: 20,
    };
    let begin = InitTransactions {
        id: NAME,
        init,
        begins: false,
        protocol: TransactionProtocol::Kafka,
    };
    let who = client.caller.send(begin).await?;
    let add = AddGroupToTransaction {
        who: who.clone(),
        group: NAME,
    };
    client.caller.send(add).await?;
    let stage = StageOffsets {
        who: who.clone(),
        group: NAME,
        member: GroupMember::Kafka(non_member()),
        offsets: client.offsets(place, 0)?,
    };
    client.caller.send(stage).await?.unwrap();
    Ok(who)
}

#[test]
fn a_commit_that_no_majority_has_does_not_end_the_wait_for_stable_offsets() {
    for seed in 0..4 {
        run_with(seed, None, async |cluster: Rc<Cluster>, _| {
            cluster.form().await;
            let place = cluster.places()[0];
            let staged = async || {
                let work = async move |client| stage(client, place).await;
                let staged = cluster.as_client(Routing::Forward, work).await;
                staged.map_err(|error| error.to_string())
            };
            let who = cluster.eventually("staging", staged).await;
            cluster.settle().await;
            let any = cluster.serving()[0].1.clone();
            let lane = any.catalog().coordinator(NAME);
            let id = any.cluster_status().leader(lane).unwrap();
            let leader = &cluster.machines[id.0 as usize - 1];
            let others = cluster.members().iter().filter(|it| it.id != id);
            let cuts = others.flat_map(|it| [(id, it.id), (it.id, id)]);
            cluster.wires.cuts.borrow_mut().extend(cuts);

            let life = leader.life().unwrap();
            let connect = |routing| Client::connect(leader.shards()[0].clone(), routing);
            let (producer, reader) = (connect(Routing::Redirect), connect(Routing::Forward));
            let commit = life.run(async move {
                let end = EndTransaction {
                    who: &who,
                    decision: Decision::Commit,
                    kafka_connected_at: Some(Duration::ZERO),
                };
                producer.caller.send(end).await.map(drop)
            });
            let fetch = async {
                cluster.world.sleep_ms(20..21).await;
                let fetch = FetchOffsets {
                    group: NAME,
                    partitions: None,
                    pending: PendingOffsets::Wait,
                };
                let fetched =
                    async move { reader.caller.send(fetch).await.map(|it| it.offsets.len()) };
                life.run(fetched).await
            };
            let heal = async {
                cluster.world.sleep_ms(1500..1501).await;
                cluster.heal();
            };
            let ((committed, fetched), ()) = zip(zip(commit, fetch), heal).await;
            assert!(committed.is_err(), "seed {seed}");
            assert_eq!(
                fetched,
                Err(TxnError::UnstableOffsets.into()),
                "seed {seed}"
            );
        });
    }
}
