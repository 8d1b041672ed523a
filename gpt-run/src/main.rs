//! The `gpt-run` program.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use gpt_run::flags::Cli;

fn main() -> ExitCode {
    match gpt_run::run(&Cli::parse(), &mut io::stdout().lock()) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has had enough, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(io::stderr(), "error: {error:#}").ok();
            ExitCode::FAILURE
        }
    }
}
