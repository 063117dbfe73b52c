//! `/metrics`, and the daemon's log as JSON.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::harness::{Host, text};

fn scrape(host: &Host) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(text(&host.greeting["http"])).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
    answer
}

#[track_caller]
fn value(metrics: &str, series: &str) -> f64 {
    metrics.lines().find_map(|line| line.strip_prefix(&format!("apollo_{series} "))).expect(series).parse().unwrap()
}

#[test]
fn the_metrics_of_all_hosts_add_up_to_what_accuracy_says() {
    let mut first = Host::new();
    first.up(&["--name=a", "--cpus=1", "--mem=1G", "--http=127.0.0.1:0"]);
    let second = first.add(&["--name=b", "--cpus=1", "--http=127.0.0.1:0"]);
    let meek = first.submit(&["--on=name=a", "--class=opportunistic", "--mem=1G", "-c", &first.gate("end")]);
    first.wait_for_tasks(&meek, "running", 1);
    assert_eq!(value(&scrape(&first), r#"memory_bytes{kind="opportunistic"}"#), f64::from(1 << 30));
    first.ok(&["run", "--on=name=a", "--mem=1G", "--", "touch", "end"]);
    first.ok(&["wait", &meek]);
    second.ok(&["run", "--each=i=1-20", "--estimate=2s", "-o", "{i}", "--", "touch", "{i}"]);

    let (accuracy, scraped) = (first.json(&["accuracy"]), [scrape(&first), scrape(&second)]);
    let sum = |series: &str| scraped.iter().map(|metrics| value(metrics, series)).sum::<f64>();
    for component in ["wait", "transfer", "runtime", "finish"] {
        let [count, seconds] =
            ["count", "sum"].map(|part| sum(&format!("estimate_error_seconds_{part}{{component=\"{component}\"}}")));
        assert_eq!((count, &accuracy[component]["count"]), (22.0, &22.into()));
        // `accuracy` works in whole milliseconds.
        assert!((seconds / count * 1e3 - accuracy[component]["mean_error_ms"].as_f64().unwrap()).abs() < 6.0);
    }
    for (kind, count) in accuracy["corrections"].as_object().unwrap() {
        assert_eq!(Some(sum(&format!("corrections_total{{kind=\"{kind}\"}}"))), count.as_f64());
    }
    assert_eq!(
        [r#"corrections_total{kind="preempted"}"#, "ledger_is_leader", r#"hosts{state="up"}"#].map(sum),
        [1.0, 1.0, 4.0]
    );
}

#[test]
fn on_request_each_line_of_the_log_is_json() {
    let mut host = Host::new();
    host.up(&["--name=a\"b", "--log-json"]);
    host.down();
    let lines: Vec<Value> = host.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["level"] == "INFO" && line["message"] == "up" && line["name"] == "a\"b"),
        "{lines:?}"
    );
}
