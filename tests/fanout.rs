//! One input that every host wants.

use crate::harness::{Host, noise};
use crate::http::ON_LOOPBACK;
use crate::metrics::{scrape, value};

const SIZE: usize = 4 << 20;

#[test]
fn it_spreads_from_peer_to_peer_and_no_host_sends_more_than_a_few_copies() {
    let mut source = Host::new();
    source.up(&["--name=source", ON_LOOPBACK]);
    let flags =
        |number| [format!("--name=h{number}"), "--cpus=1".into(), "--label=reads=yes".into(), ON_LOOPBACK.into()];
    let readers: Vec<_> = (0..7).map(|number| source.add(&flags(number).each_ref().map(String::as_str))).collect();
    readers.iter().for_each(|reader| reader.wait_for_hosts(8));
    source.write("wanted", noise("wanted", SIZE));
    let read = format!("cmp $f {} && {}", source.path("wanted"), source.gate("end"));
    source.write(
        "job.toml",
        format!(
            "axes.i.range = '1-7'\n\
        step.make = {{ on.name = 'source', out.f = 'big', run = \"cp {} $f\" }}\n\
        step.read = {{ on.reads = 'yes', each = ['i'], in.f = 'big', run = \"{read}\" }}",
            source.path("wanted")
        ),
    );
    let job = source.submit(&["job.toml"]);
    source.wait_for_tasks(&job, "running", 7);
    source.open("end");
    source.ok(&["wait", &job]);

    let copies = |host: &Host| value(&scrape(host), "sent_bytes_total") as usize / SIZE;
    let sent: Vec<_> = [&source].into_iter().chain(&readers).map(copies).collect();
    assert_eq!(sent.iter().sum::<usize>(), 7, "{sent:?}");
    // Two each, unless this machine is so slow that the tree is given up and begun again.
    assert!(sent.iter().all(|&copies| copies <= 4), "{sent:?}");
}
