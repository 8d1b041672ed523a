//! The `gpt-train` program.

use std::io::{Write, stderr};
use std::process::ExitCode;

use gpt_train::Ending;
use gpt_train::flags::{Cli, Command};
use gpt_train::ranks::{Agreed, Job, Ranks};

fn main() -> ExitCode {
    let job = match Job::join() {
        Ok(job) => job,
        Err(error) => return fail(format_args!("{error:#}")),
    };
    let ranks = job.ranks;
    let cli = match Cli::from_arguments(std::env::args_os()) {
        Ok(cli) => cli,
        Err(error) => {
            ranks.leads().then(|| error.print());
            return ExitCode::from(error.exit_code() as u8);
        }
    };
    match run(cli, ranks) {
        Ok(Ending::Finished) => ExitCode::SUCCESS,
        // As a shell reports a program that the signal ended.
        Ok(Ending::Interrupted(signal)) => ExitCode::from(128 + signal),
        Err(error) if ranks.count > 1 && !error.is::<Agreed>() => {
            let failure = fail(format_args!("on rank {}: {error:#}", ranks.index));
            job.abort();
            failure
        }
        Err(error) if ranks.leads() => fail(format_args!("{error:#}")),
        Err(_) => ExitCode::FAILURE,
    }
}

fn run(mut cli: Cli, ranks: Ranks) -> anyhow::Result<Ending> {
    match &mut cli.command {
        Some(Command::Eval(flags)) => {
            flags.machine.ranks = ranks;
            gpt_train::eval(flags).map(|()| Ending::Finished)
        }
        None => {
            cli.train.machine.ranks = ranks;
            gpt_train::train(&cli.train)
        }
    }
}

fn fail(message: std::fmt::Arguments) -> ExitCode {
    writeln!(stderr(), "error: {message}").ok();
    ExitCode::FAILURE
}
