use apollo_shared::named::Units;
use apollo_shared::time::Micros;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::plan::Plan;

fn compile(head: &str, command_line: &str) -> Result<JobSpec, String> {
    let environment = [("SBATCH_JOB_NAME", "env"), ("KEPT", "1"), ("APOLLO_TOKEN", "secret"), ("SLURM_NTASKS", "9")];
    let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
    let submitter = Submitter { dir: "/work".into(), environment, ..Submitter::default() };
    let script = Script { name: "a.sh".into(), text: format!("#!/bin/bash\n{head}\ntrue\n"), arguments: Vec::new() };
    let settings = Settings::gather(&script, &submitter, &options::parse(command_line.split_whitespace(), None)?.0)?;
    settings.compile(script, &submitter, |label| Vec::from_iter((label == "gpu").then(|| "a100".into())))
}

fn step(command_line: &str) -> Step {
    compile("", command_line).unwrap().steps.remove(0)
}

#[test]
fn times_are_read_as_slurm_reads_them() {
    let forms =
        [("10", 600), ("10:00", 600), ("1:02:03", 3_723), ("2-3", 183_600), ("1-0:30", 88_200), ("1-00:00:05", 86_405)];
    for (text, secs) in forms {
        assert_eq!(step(&format!("-t {text}")).timeout, Some(Micros::from_secs(secs)), "{text}");
    }
    assert_eq!((step("--time=0").timeout, step("--time=UNLIMITED").timeout), (None, None));
}

#[test]
fn tasks_multiply_what_is_asked_for_each() {
    let asked = step("-n3 -c 2 --mem-per-cpu=100 --gpus-per-task=a100:2");
    assert_eq!((asked.cpus, asked.mem, asked.gpus), (MilliCpus::whole(6), vec![Bytes::mib(600)], Units::whole(6)));
    assert_eq!(asked.on["gpu"], "a100");
    assert_eq!((step("--mem 2gb").mem, step("--mem=0").mem), (vec![Bytes::mib(2_048)], Vec::new()));
}

#[test]
fn the_command_line_wins_over_variables_and_those_over_directives() {
    let head =
        "#SBATCH -J 'own name' -c 2 # it's a comment\n##SBATCH -c 3\n\n#SBATCH --nodes=2 --out=o\nls\n#SBATCH -c 4";
    let spec = compile(head, "-N1").unwrap();
    assert_eq!(
        (&*spec.name, spec.steps[0].cpus, &*spec.slurm.unwrap().streams.output),
        ("env", MilliCpus::whole(2), "o")
    );
    assert_eq!(compile(head, "-N1 -J line").unwrap().name, "line");
}

#[test]
fn neither_the_token_nor_another_jobs_variables_are_exported() {
    let names =
        |spec: JobSpec| spec.environment.map(|all| all.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>());
    assert_eq!(names(compile("", "").unwrap()).unwrap(), ["SBATCH_JOB_NAME", "KEPT"]);
    let some = compile("", "--export=KEPT,NEW=a=b,APOLLO_TOKEN").unwrap();
    assert_eq!(some.steps[0].program.env[..2], [("KEPT".into(), "1".into()), ("NEW".into(), "a=b".into())]);
    assert!(!format!("{some:?}").contains("secret") && names(some).unwrap().is_empty());
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let cases = [
        ("--nodes=2", "line 2 of the script: --nodes: a job runs on one host"),
        ("--exclusive", "--exclusive cannot be honoured"),
        ("-C skylake", "--constraint cannot be honoured"),
        ("-d singleton", "`singleton` cannot be honoured"),
        ("--gres=gpu:v100:1", "no host has the label gpu=v100; they have a100"),
        ("--memory=4G", "did you mean --mem"),
        ("--cpus=4", "could be any of"),
        ("--time=1h", "`1h` is not a time"),
        ("--array=0-4294967295", "over the limit"),
        ("-J two words", "`words` is not an option"),
        ("-o", "--output needs a value"),
    ];
    for (directive, cause) in cases {
        let reason = compile(&format!("#SBATCH {directive}"), "").unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

const PIECES: [&str; 30] = [
    "\n#SBATCH ",
    " ",
    "-",
    "=",
    ":",
    ",",
    "%",
    "@",
    "'",
    "#",
    "0",
    "1",
    "20",
    "99999999999",
    "é",
    "gpu",
    "G",
    "afterok",
    "B:USR1",
    " --array=",
    " --time=",
    " --mem-per-cpu=",
    " --gres=",
    " -n",
    " -c",
    " -d ",
    " --signal=",
    " --export=",
    " --nice=",
    " -N",
];

proptest! {
    #[test]
    fn any_directives_give_a_usable_plan_or_a_message(pieces in vec(select(&PIECES), 0..10)) {
        if let Ok(spec) = compile(&format!("#SBATCH {}", pieces.concat()), "") {
            let plan = Plan::new(Arc::new(spec)).unwrap();
            prop_assert!(plan.task_count() > 0 && plan.spec().steps[0].cpus >= MilliCpus::whole(1));
        }
    }

    #[test]
    fn a_quoted_value_arrives_as_it_was(name in "[ -~é]{1,30}") {
        let spec = compile(&format!("#SBATCH --output {}", shlex::try_quote(&format!("x{name}")).unwrap()), "").unwrap();
        prop_assert_eq!(&spec.slurm.unwrap().streams.output[1..], name);
    }
}
