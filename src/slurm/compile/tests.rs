use apollo_job_manager::plan::Plan;
use apollo_shared::model::named::Units;
use apollo_shared::model::time::Micros;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

fn variables(text: &str) -> Vec<(String, OsString)> {
    text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
}

fn job_step(command_line: &str, environment: &str) -> Result<JobStep, String> {
    JobStep::new(&options::parse(Tool::Srun, command_line.split_whitespace(), None)?.0, &variables(environment), 1)
}

fn compile(head: &str, command_line: &str) -> Result<JobSpec, String> {
    let environment = variables("SBATCH_JOB_NAME=env KEPT=1 APOLLO_TOKEN=secret SLURM_JOB_ID=7 SLURM_NTASKS=9");
    let submitter = Submitter { dir: "/work".into(), environment, ..Submitter::default() };
    let script = Script { name: "a.sh".into(), text: format!("#!/bin/bash\n{head}\ntrue\n"), arguments: Vec::new() };
    let settings =
        Settings::gather(&script, &submitter, &options::parse(Tool::Sbatch, command_line.split_whitespace(), None)?.0)?;
    settings.compile(script, &submitter, |label| Vec::from_iter((label == "gpu").then(|| "a100".into())))
}

fn step(command_line: &str) -> Step {
    compile("", command_line).unwrap().steps.remove(0)
}

#[test]
fn times_are_read_as_slurm_reads_them() {
    let forms =
        [("10", 600), ("10:00", 600), ("1:02:03", 3_780), ("2-3", 183_600), ("1-0:30", 88_200), ("1-00:00:05", 86_460)];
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
        (&*spec.name, spec.steps[0].cpus, &*spec.launch.unwrap().streams.output),
        ("env", MilliCpus::whole(2), "o")
    );
    assert_eq!(compile(head, "-N1 -J line").unwrap().name, "line");
}

#[test]
fn neither_the_token_nor_another_jobs_variables_are_exported() {
    let names =
        |spec: JobSpec| spec.environment.map(|all| all.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>());
    assert_eq!(names(compile("", "").unwrap()).unwrap(), ["KEPT", "SBATCH_JOB_NAME"]);
    let some = compile("", "--export=KEPT,NEW=a=b,APOLLO_TOKEN").unwrap();
    assert_eq!(*some.environment.clone().unwrap(), variables("KEPT=1 NEW=a=b"));
    assert!(!format!("{some:?}").contains("secret") && !format!("{:?}", some.steps).contains("a=b"));
}

#[test]
fn a_comma_in_quotes_is_part_of_an_exported_value() {
    let spec = compile("", r#"--export=A="x,y",'B=p,q',C=it's,D=1"#).unwrap();
    assert_eq!(*spec.environment.unwrap(), variables(r#"A="x,y" B=p,q C=it's D=1"#));
}

#[test]
fn a_variable_turns_a_flag_on_when_it_is_empty_yes_or_a_number_above_zero() {
    let is_on = |value: &str| {
        !options::of_variables(Tool::Sbatch, &variables(&format!("SBATCH_WAIT={value}"))).unwrap().is_empty()
    };
    assert_eq!(["", "yes", "2", "0", "no"].map(is_on), [true, true, true, false, false]);
}

#[test]
fn every_variable_stands_for_an_option_that_is_honoured_or_refused() {
    for (tool, table) in [(Tool::Sbatch, options::SBATCH_VARIABLES), (Tool::Srun, options::SRUN_VARIABLES)] {
        for (variable, option) in table.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
            match options::of_variables(tool, &variables(&format!("{variable}=1"))) {
                Ok(given) => assert_eq!(given.len(), 1, "{variable}"),
                Err(reason) => assert!(reason.starts_with(&format!("{variable}: --{option} cannot")), "{reason}"),
            }
        }
    }
}

#[test]
fn a_warning_that_is_due_at_the_start_comes_once_a_trap_can_be_set() {
    let lead =
        |options| compile("", options).unwrap().launch.unwrap().warning.map(|warning| warning.lead.0 / 1_000_000);
    assert_eq!(["-t2 --signal=USR1@300", "-t2 --signal=USR1", "--signal=USR1"].map(lead), [Some(90), Some(60), None]);
}

#[test]
fn a_steps_tasks_see_the_gpus_that_its_binding_gives_them() {
    let seen = |command_line: &str| {
        let step = job_step(command_line, "SLURM_NTASKS=4 SLURM_GPUS_PER_TASK=1")?;
        let gpus = ["a", "b", "c", "d"].map(String::from);
        let of_rank = |rank| Ok(step.binding.choose(rank, &gpus[..step.gpus(step.tasks).unwrap() as usize])?.concat());
        (0..step.tasks).map(of_rank).collect::<Result<Vec<_>, String>>().map(|all| all.join(" "))
    };
    let expected = [
        ("", "a b c d"),
        ("-n2 --gpus-per-task=2", "ab cd"),
        ("-n1 --gres=gpu:2", "ab"),
        ("-n1 --gres=none", ""),
        ("-n2 --gpu-bind=none", "ab ab"),
        ("--gpu-bind=single:2", "a a b b"),
        ("--gpu-bind=verbose,map_gpu:3*2,0", "d d a d"),
        ("-n2 -G4 --gpu-bind=mask_gpu:0x5,a", "ac bd"),
    ];
    expected.iter().for_each(|(command_line, gpus)| assert_eq!(seen(command_line).unwrap(), *gpus, "{command_line}"));
    assert!(seen("--gpu-bind=map_gpu:4").unwrap_err().contains("GPU 4"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let cases = [
        ("--nodes=3-2", "line 2 of the script: --nodes: the range 3-2 runs backwards"),
        ("--deadline=noon", "--deadline cannot be honoured"),
        ("-C a|b&c", "`a|b&c` cannot be honoured"),
        ("-C gpu*2", "`gpu*2` cannot be honoured"),
        ("-d aftercorr:1", "`aftercorr` cannot be honoured"),
        ("-d after:1+5", "the delay in `1+5`"),
        ("-d afterok:1,afternotok:1", "both succeed and fail"),
        ("-x n[1-9999999]", "up to 100000 hosts"),
        ("-w a -x a,b", "--exclude does too"),
        ("--cpus-per-gpu=2", "goes with a number of GPUs"),
        ("--gres=gpu:v100:1", "no host has the label gpu=v100; they have a100"),
        ("--memory=4G", "did you mean --mem"),
        ("--cpus=4", "could be any of"),
        ("--time=1h", "`1h` is not a time"),
        ("--array=0-4294967295", "over the limit"),
        ("-J two words", "`words` is not an option"),
        ("--gpus=a100:1,v100:1", "only one kind of GPU"),
        ("--gres=gpu:a100:1,gpu:v100:1", "only one kind of GPU"),
        ("--propagate=HEAP", "`HEAP` is not ALL"),
        ("-o", "--output needs a value"),
    ];
    for (directive, cause) in cases {
        let reason = compile(&format!("#SBATCH {directive}"), "").unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_list_of_hosts_is_expanded() {
    assert_eq!(
        values::hosts("n[08-10,3],a r[1-2]c[1-2]-ib").unwrap().join(" "),
        "n08 n09 n10 n3 a r1c1-ib r1c2-ib r2c1-ib r2c2-ib"
    );
    assert!(["n[1", "n[]", "n[3-1]", "n[1-999][1-999]"].into_iter().all(|text| values::hosts(text).is_err()));
}

const PIECES: [&str; 42] = [
    " -x ",
    " -C ",
    "[",
    "]",
    "|",
    "&",
    "?",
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
    "\"",
    "_",
    "*",
    " --gpu-bind=map_gpu:",
    " --gpus-per-task=",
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
    fn any_options_give_a_step_or_a_message(pieces in vec(select(&PIECES[8..]), 0..10)) {
        if let Ok(step) = job_step(&pieces.concat(), "SLURM_GPUS_PER_TASK=1") {
            let gpus = ["a".into()];
            prop_assert!(step.tasks > 0 && step.binding.choose(step.tasks - 1, &gpus).map_or(0, |own| own.len()) <= 1);
        }
    }

    #[test]
    fn a_quoted_value_arrives_as_it_was(name in "[ -~é]{1,30}") {
        let spec = compile(&format!("#SBATCH --output {}", shlex::try_quote(&format!("x{name}")).unwrap()), "").unwrap();
        prop_assert_eq!(&spec.launch.unwrap().streams.output[1..], name);
    }
}

proptest! {
    #[test]
    fn a_list_of_hosts_reads_back_as_it_was(names in vec("(n|gpu-|)(0?[089]|1[01]|0?99|10[01]|)x?", 1..8)) {
        let names = Vec::from_iter(names.into_iter().filter(|name| !name.is_empty()));
        prop_assert_eq!(values::hosts(&slurm_names::host_list(names.iter().map(String::as_str))), Ok(names));
    }
}
