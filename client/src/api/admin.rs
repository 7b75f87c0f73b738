//! Administration: topics, groups, transactions, users, the cluster and backups.

use std::time::Duration;

use millrace_wire::v2::extension::{TransactionDescription, UserDescription as User};
use millrace_wire::v2::{Command, OkLine};

use crate::api::client::Client;
use crate::backup::Backup;
use crate::cluster::{self, Cluster, ClusterChange};
use crate::consumer::Start;
use crate::error::Error;
use crate::filter::Filter;
use crate::group::admin as group_admin;
use crate::group::admin::Group;
use crate::pool::Repeat;
use crate::topics::{self, Page, PartitionOffsets, Topic, TopicOptions};
use crate::transaction::admin as transaction_admin;
use crate::users::{self, UserOptions};

impl Client {
    /// Creates a topic, or fails with `topic_already_exists`.
    pub async fn create_topic(&self, topic: &str, options: TopicOptions) -> Result<Topic, Error> {
        topics::change_topic(&self.pool, Command::CREATE_TOPIC, topic, options).await
    }

    /// Changes settings or adds partitions. Added partitions move keys.
    pub async fn alter_topic(&self, topic: &str, options: TopicOptions) -> Result<Topic, Error> {
        topics::change_topic(&self.pool, Command::ALTER_TOPIC, topic, options).await
    }

    /// A topic's settings and partitions.
    pub async fn describe_topic(&self, topic: &str) -> Result<Topic, Error> {
        topics::describe_topic(&self.pool, topic).await
    }

    /// The names of all topics, sorted.
    pub async fn list_topics(&self) -> Result<Vec<String>, Error> {
        topics::list_topics(&self.pool).await
    }

    /// Removes every record of a topic. Offsets start again at 0.
    pub async fn truncate_topic(&self, topic: &str) -> Result<(), Error> {
        topics::truncate_topic(&self.pool, topic).await
    }

    /// Removes a topic and its records.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::DELETE, Repeat::IfNotAccepted, |request| {
                request.field("topic", topic);
            });
        reply.await.map(drop)
    }

    /// How many partitions a topic has. It needs none of them to have a leader.
    pub async fn partition_count(&self, topic: &str) -> Result<u32, Error> {
        topics::partition_count(&self.pool, topic).await
    }

    /// The readable range of each of a topic's partitions, which must all have a leader.
    pub async fn list_offsets(&self, topic: &str) -> Result<Vec<PartitionOffsets>, Error> {
        topics::list_offsets(&self.pool, topic).await
    }

    /// The readable range of one partition, whatever has become of the others.
    pub async fn partition_offsets(
        &self,
        topic: &str,
        partition: u32,
    ) -> Result<PartitionOffsets, Error> {
        topics::partition_offsets(&self.pool, topic, partition).await
    }

    /// Reads one page of at most `records_max` (up to 1,000) records, without waiting.
    pub async fn browse(
        &self,
        topic: &str,
        partition: u32,
        from_offset: u64,
        records_max: u32,
    ) -> Result<Page, Error> {
        topics::browse(&self.pool, topic, partition, from_offset, records_max).await
    }

    /// The names of all groups, sorted.
    pub async fn list_groups(&self) -> Result<Vec<String>, Error> {
        group_admin::list_groups(&self.pool).await
    }

    /// A group's members, commits and lag.
    pub async fn describe_group(&self, group: &str) -> Result<Group, Error> {
        let reply = self
            .pool
            .call_group(group, Command::DESCRIBE_GROUP, Repeat::Always, |_| {});
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    /// Sets a group's commits in `topic`, or in one partition of it, backwards or forwards.
    /// It creates the group if need be, and fails with `group_in_use` while that has members.
    /// A queue group on `topic` goes on from there too, and its receipts become stale.
    pub async fn reset_group(
        &self,
        group: &str,
        topic: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<Group, Error> {
        group_admin::reset_group(&self.pool, group, topic, partition, to).await
    }

    /// Replaces the filter that a group's members must have, from its commits on. It fails with
    /// `group_in_use` while the group has members.
    pub async fn set_group_filter(&self, group: &str, filter: &Filter) -> Result<Group, Error> {
        let reply = self.pool.call_group(
            group,
            Command::SET_GROUP_FILTER,
            Repeat::Always,
            |request| {
                filter.write_fields(request);
            },
        );
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    /// Removes a group with its commits and queues, or fails with `group_in_use` while it has
    /// members.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let reply =
            self.pool
                .call_group(group, Command::DELETE_GROUP, Repeat::IfNotAccepted, |_| {});
        reply.await.map(drop)
    }

    /// The transactions that are open or ending, by id; or every transactional id.
    pub async fn list_transactions(
        &self,
        includes_finished: bool,
    ) -> Result<Vec<TransactionDescription>, Error> {
        transaction_admin::list_pages(&self.pool, None, includes_finished).await
    }

    /// The transactions that hold readers of `topic` back, and where.
    pub async fn transactions_on(&self, topic: &str) -> Result<Vec<TransactionDescription>, Error> {
        transaction_admin::list_pages(&self.pool, Some(topic), false).await
    }

    /// A transactional id's latest transaction, with its partitions and groups.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        transaction_admin::call_on_id(
            &self.pool,
            id,
            Command::DESCRIBE_TRANSACTION,
            Repeat::Always,
        )
        .await
    }

    /// Aborts an open transaction. Its producer must start a new epoch before it writes again.
    pub async fn abort_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        transaction_admin::call_on_id(
            &self.pool,
            id,
            Command::ABORT_TRANSACTION,
            Repeat::IfNotAccepted,
        )
        .await
    }

    /// Adds a user. The first one turns authentication on, and must have `admin`.
    pub async fn add_user(
        &self,
        name: &str,
        token: &str,
        options: &UserOptions,
    ) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
                request.field("action", "add").field("name", name);
                options.write(request.field("new_token", token));
            });
        reply.await.map(drop)
    }

    /// Adds a user that logs in only by certificate or JWT, to give that name permissions or quotas.
    pub async fn add_user_without_token(
        &self,
        name: &str,
        options: &UserOptions,
    ) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
                request.field("action", "add").field("name", name);
                options.write(request.field("login", "external"));
            });
        reply.await.map(drop)
    }

    /// Changes a user's permissions or quotas. Its open connections feel that at once.
    pub async fn alter_user(&self, name: &str, options: &UserOptions) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
                options.write(request.field("action", "alter").field("name", name));
            });
        reply.await.map(drop)
    }

    /// Replaces a user's token, which ends every login made with the old one. Users may replace
    /// their own, and then need a new client.
    pub async fn set_user_token(&self, name: &str, token: &str) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::SET_TOKEN, Repeat::IfNotAccepted, |request| {
                request.field("name", name).field("new_token", token);
            });
        reply.await.map(drop)
    }

    /// Sets the secret with which RocketMQ's clients sign as this user, and ends the logins made with
    /// any old one. The broker stores it as it is, so it should not be the user's token.
    pub async fn set_signing_secret(&self, name: &str, secret: &str) -> Result<(), Error> {
        let reply = self.pool.call(
            Command::SET_SIGNING_SECRET,
            Repeat::IfNotAccepted,
            |request| {
                request.field("action", "set").field("name", name);
                request.field("new_secret", secret);
            },
        );
        reply.await.map(drop)
    }

    /// Takes away a user's signing secret, if it has one, and ends the logins made with it.
    pub async fn remove_signing_secret(&self, name: &str) -> Result<(), Error> {
        let reply = self.pool.call(
            Command::SET_SIGNING_SECRET,
            Repeat::IfNotAccepted,
            |request| {
                request.field("action", "remove").field("name", name);
            },
        );
        reply.await.map(drop)
    }

    /// Removes a user, and ends its logins.
    pub async fn remove_user(&self, name: &str) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
                request.field("action", "remove").field("name", name);
            });
        reply.await.map(drop)
    }

    /// Every user, in the order of their names.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        users::list_users(&self.pool).await
    }

    /// The nodes and lanes, from a node that has the current catalog if one can be reached.
    pub async fn describe_cluster(&self) -> Result<Cluster, Error> {
        cluster::describe_cluster(&self.pool).await
    }

    /// Waits until the cluster is [`Cluster::settled`], or `limit` has passed, and returns it as it
    /// then is. It rides out the restart of the node that it asks.
    pub async fn wait_until_settled(&self, limit: Duration) -> Result<Cluster, Error> {
        cluster::wait_until_settled(&self.pool, limit).await
    }

    /// Commits a change to the plan. It does not wait for the lanes to follow.
    pub async fn change_cluster(&self, change: ClusterChange) -> Result<(), Error> {
        cluster::change_cluster(&self.pool, change).await
    }

    /// Makes `node`, which must be in sync, lead a partition's lane, and so **every** partition on
    /// that lane. Returns the lane once it does.
    pub async fn elect_leader(&self, topic: &str, partition: u32, node: u32) -> Result<u32, Error> {
        let reply = self
            .pool
            .call(Command::ELECT_LEADER, Repeat::Always, |request| {
                request.field("topic", topic).field("partition", partition);
                request.field("broker", node);
            });
        Ok(OkLine::decode(&reply.await?)?.parse("lane")?)
    }

    /// Begins to move a partition's lane, with **every** partition on it, to `nodes`. The first will
    /// lead. Returns the lane.
    pub async fn reassign_partition(
        &self,
        topic: &str,
        partition: u32,
        nodes: &[u32],
    ) -> Result<u32, Error> {
        let replicas = Vec::from_iter(nodes.iter().map(u32::to_string)).join(",");
        let reply = self
            .pool
            .call(Command::REASSIGN_PARTITION, Repeat::Always, |request| {
                request.field("topic", topic).field("partition", partition);
                request.field("replicas", replicas);
            });
        Ok(OkLine::decode(&reply.await?)?.parse("lane")?)
    }

    /// Begins a copy of the whole store, as it is at one moment before the first bytes come. It
    /// needs `admin`. `millrace restore` makes a store of the bytes.
    pub async fn backup(&self) -> Result<Backup, Error> {
        Backup::start(&self.pool).await
    }
}
