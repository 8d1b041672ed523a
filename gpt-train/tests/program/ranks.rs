//! Several ranks on one machine. All but the first test need the `mpi` feature, and its `mpiexec` on the path.

use crate::Folder;

#[test]
fn a_rank_that_cannot_reach_the_others_refuses_to_train() {
    let folder = Folder::new();
    let mut command = folder.command("--data input.txt --steps 1");
    let output = command.env("SLURM_STEP_NUM_TASKS", "4").assert().code(1).get_output().clone();
    assert!(
        String::from_utf8(output.stderr).unwrap().contains("SLURM_STEP_NUM_TASKS says that this is one of several")
    );
    assert_eq!(folder.names(), ["input.txt"]);
}

#[cfg(feature = "mpi")]
mod mpi {
    use std::fs;
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Command, Stdio};

    use serde_json::Value;

    use crate::{Folder, SMALL, corpus, create_command, number, program};

    /// Two and three ranks do not divide the batch.
    const RUN: &str =
        "--data input.txt --batch 7 --dropout 0.1 --precision f32 --threads 1 --log log.jsonl --overwrite";

    impl Folder {
        /// A rank for each of `own_flags`. The lead works here, and each other rank in a folder of its own.
        fn launch(&self, flags: &str, own_flags: &[&str]) -> Command {
            let mut command = create_command("mpiexec");
            for (rank, own) in own_flags.iter().enumerate() {
                let folder = if rank == 0 { String::new() } else { format!("rank{rank}/") };
                if !self.path(&format!("{folder}input.txt")).exists() {
                    self.write(&format!("{folder}input.txt"), self.read("input.txt"));
                }
                command.args((rank > 0).then_some(":")).args(["-n", "1", "-wdir"]).arg(self.path(&folder));
                command.args(["sh", "-c", "echo $$ >pid; exec \"$0\" \"$@\""]).arg(program());
                command.args([flags, own].into_iter().flat_map(str::split_whitespace));
            }
            command.stdin(Stdio::null());
            command
        }

        /// Standard output and standard error.
        #[track_caller]
        fn on_ranks(&self, flags: &str, own_flags: &[&str], succeeds: bool) -> [String; 2] {
            let output = self.launch(flags, own_flags).output().unwrap();
            let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
            assert_eq!(output.status.success(), succeeds, "{said:?}");
            said
        }

        fn losses(&self) -> Vec<f64> {
            let events = self.read("log.jsonl");
            let events = serde_json::Deserializer::from_slice(&events).into_iter::<Value>().map(Result::unwrap);
            events.filter(|event| event["event"] != "plan").map(|event| number(&event["val_loss"])).collect()
        }
    }

    #[track_caller]
    fn assert_same_curve(found: &[f64], expected: &[f64], tolerance: f64) {
        let is_close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < tolerance);
        assert!(is_close && found.len() == expected.len(), "{found:?}, not {expected:?}");
    }

    #[test]
    fn any_number_of_ranks_follows_one_curve_and_only_the_lead_prints_and_writes() {
        for (flags, counts) in [("", [2, 3]), ("--batch 2 --optimizer adamw --threads 2", [1, 3])] {
            let (folder, flags) = (Folder::new(), format!("{SMALL} {RUN} --eval-every 10 {flags}"));
            folder.run(&flags, 0);
            let expected = folder.losses();
            assert!(expected[4] < expected[0] - 0.5);
            for count in counts {
                let [_, said] = folder.on_ranks(&flags, &vec![""; count], true);
                assert_same_curve(&folder.losses(), &expected, 1e-4);
                assert_eq!(said.matches("step     40").count(), 1, "{said}");
            }
            assert_eq!(fs::read_dir(folder.path("rank2")).unwrap().count(), ["input.txt", "pid"].len());
        }
    }

    #[test]
    fn eval_and_a_time_budget_are_shared() {
        let folder = Folder::new();
        let [_, said] = folder.on_ranks("--data input.txt --threads 1 --time 2s", &["", ""], true);
        assert!(said.contains("on each of 2 ranks"), "{said}");
        let eval = format!("eval {} --data input.txt --json --threads 1", folder.path("model.safetensors").display());
        let [found, expected] = [folder.on_ranks(&eval, &["", "", ""], true), folder.run(&eval, 0)]
            .map(|[json, _]| number(&serde_json::from_str::<Value>(&json).unwrap()["loss"]));
        assert_same_curve(&[found], &[expected], 1e-9);
    }

    #[test]
    fn ranks_that_differ_are_refused_once_before_anything_is_written() {
        let (folder, flags) = (Folder::new(), format!("{SMALL} {RUN}"));
        folder.write("rank1/other.txt", corpus(1, 2_000));
        for (own, cause) in [
            ("--data other.txt", "on rank 1: the corpus's hash is not the same as on rank 0"),
            ("--lr 0.5", "on rank 1: --lr is not the same"),
            ("--threads 2", "on rank 1: the machine is not the same"),
            ("--data missing.txt", "on rank 1: cannot read missing.txt"),
        ] {
            let [_, said] = folder.on_ranks(&flags, &["", own], false);
            assert!(said.contains(cause) && said.matches("error: ").count() == 1, "{said}");
        }
        assert_eq!(folder.names(), ["input.txt", "pid", "rank1"]);
    }

    #[test]
    fn a_job_whose_rank_is_stopped_or_killed_resumes_on_another_number() {
        let flags = format!("{SMALL} {RUN} --steps 900 --eval-every 100 --optimizer adamw --lr 3e-4");
        let unbroken = Folder::new();
        unbroken.run(&flags, 0);
        for (signal, rank) in [("-TERM", "rank1/pid"), ("-KILL", "rank1/pid"), ("-KILL", "pid")] {
            let folder = Folder::new();
            let mut job =
                folder.launch(&flags, &["", ""]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            let mut notes = BufReader::new(job.stderr.take().unwrap());
            assert!(notes.by_ref().lines().any(|said| said.unwrap().starts_with("step    100")));
            let kill = format!("kill {signal} $(cat {})", folder.path(rank).display());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            let notes = std::io::read_to_string(notes).unwrap();
            assert!(
                !job.wait().unwrap().success() && notes.contains("saved the state") == (signal == "-TERM"),
                "{notes}"
            );

            let [_, said] = folder.on_ranks(&format!("{flags} --resume"), &["", "", ""], true);
            assert!(said.contains("resuming from step"), "{said}");
            let [found, expected] = [&folder, &unbroken].map(|folder| folder.losses().pop().unwrap());
            assert_same_curve(&[found], &[expected], 1e-4);
        }
    }

    #[test]
    #[ignore = "needs the shim"]
    fn shim_ranks_take_gpus_only_together() {
        let directory = Folder::new();
        let flags = format!("{SMALL} {RUN} --device auto --dry-run");
        let read_stderr = |command: &mut Command| {
            let output = command.output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stderr).unwrap()
        };
        let stderr = read_stderr(&mut directory.launch(&flags, &["", ""]));
        assert!(stderr.contains("machine   cuda:0"), "{stderr}");
        let stderr = read_stderr(&mut directory.launch(&flags, &["", "", ""]));
        assert!(stderr.contains("not the GPU: each of the 3 ranks needs its own GPU, and they have 2"), "{stderr}");
        let stderr = read_stderr(directory.launch(&flags, &["", ""]).env("GPT_CUDA_LIBRARY_PATH", "/missing"));
        assert!(stderr.contains("not the GPU: NCCL is not installed"), "{stderr}");
    }

    #[test]
    #[ignore = "needs two GPUs"]
    fn two_gpus_sum_through_nccl() {
        let (folder, flags) = (Folder::new(), format!("{SMALL} {RUN} --steps 8 --eval-every 4 --val-fraction 0.01"));
        folder.run(&flags, 0);
        let expected = folder.losses();
        folder.on_ranks(&format!("{flags} --device cuda"), &["", ""], true);
        assert_same_curve(&folder.losses(), &expected, 1e-4);
    }
}
