//! Record batches and their compression.

mod batches;
mod compression;
mod samples;
mod steps;
