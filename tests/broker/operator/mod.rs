//! What an operator uses: the commands around a broker, the files in `tuning/`, and the manual.

mod commands;
mod deployment;
mod json_lines;
mod monitoring;
mod readme;
mod scrapers;
