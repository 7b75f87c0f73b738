//! The manual's Rust examples, which are compiled and never run, and what they leave to the reader.

#![allow(unused, clippy::while_immutable_condition)]

use std::time::Duration;

use millrace::client::*;

type Outcome = Result<(), Box<dyn std::error::Error>>;

struct Database;

impl Database {
    fn commit(&self) -> Outcome {
        Ok(())
    }

    fn outcome_of<T>(&self, _: &T) -> Option<bool> {
        None
    }
}

async fn handle<T>(_: T) -> Outcome {
    Ok(())
}

fn work(_: &Message) -> String {
    String::new()
}

fn invoice_for(_: &ConsumedRecord) -> String {
    String::new()
}

include!(concat!(env!("OUT_DIR"), "/examples.rs"));
