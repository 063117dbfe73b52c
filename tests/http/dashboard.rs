//! The dashboard in a real browser.

mod labels;
mod links;
mod logs;
mod mistakes;
mod search;

use anyhow::Result;
use apollo_bench::browser::Browser;
use serde_json::{Value, json};

use crate::harness::http::{Api, served};
use crate::harness::{Host, skip, text};

/// Markup, a terminal's escapes, and a character that reverses the text after it.
const NASTY: &str = "<img id=in src=x onerror=alert(1)>\u{1b}[31m\u{202e}";
const NASTY_ON_A_PAGE: &str = r"<img id=in src=x onerror=alert(1)>\x1b[31m\u202e";
const NASTY_IN_A_TABLE: &str = r"<img id=in src=x onerror=alert(1)>\u{1b}[31m\u{202e}";

/// Runs `test`, and checks that no page threw an error meanwhile.
fn with_browser(test: impl FnOnce(&mut Browser) -> Result<()>) -> Result<()> {
    if Browser::find().or_else(|| skip("there is no Chromium")).is_none() {
        return Ok(());
    }
    let mut browser = Browser::start()?;
    for domain in ["Runtime", "Log"] {
        browser.call(&format!("{domain}.enable"), json!({}))?;
    }
    test(&mut browser)?;
    let is_error = |event: &&Value| {
        let logged = &event["params"]["entry"];
        event["method"] == "Runtime.exceptionThrown" || (logged["source"] != "network" && logged["level"] == "error")
    };
    assert_eq!(browser.events.iter().filter(is_error).collect::<Vec<_>>(), Vec::<&Value>::new());
    Ok(())
}

/// Opens a page by a link that logs in.
fn visit(browser: &mut Browser, api: &Api, page: &str) -> Result<()> {
    let joint = if page.contains('?') { '&' } else { '?' };
    browser.open("about:blank")?;
    browser.open(&format!("{}/#/{page}{joint}token={}", api.origin, api.token))
}

fn texts(browser: &mut Browser, selector: &str) -> Result<Vec<String>> {
    let script = format!("[...document.querySelectorAll({})].map((one) => one.textContent)", json!(selector));
    Ok(serde_json::from_value(browser.eval(&script)?)?)
}

/// Does what someone with only a keyboard would.
fn tab_to_and_enter(browser: &mut Browser, selector: &str, text: &str) -> Result<()> {
    browser.wait_for_text(selector, text)?;
    for _ in 0..200 {
        if browser.eval(&format!("document.activeElement === {}", Browser::element(selector, text)))? == true {
            return browser.press("Enter");
        }
        browser.press("Tab")?;
    }
    anyhow::bail!("Tab does not lead to {text}")
}

fn assert_no_markup(browser: &mut Browser) -> Result<()> {
    let found =
        browser.eval(r"[document.getElementById('in'), /[\x1b\u202e]/.exec(document.documentElement.textContent)]")?;
    assert_eq!(found, json!([null, null]));
    Ok(())
}

fn log_in(browser: &mut Browser, host: &Host, api: &Api) -> Result<()> {
    browser.open(&format!("{}/#/?token=stale", api.origin))?;
    browser.wait_for_text("[role=alert]", "That token is not good here")?;
    browser.open(host.ok(&["dashboard"]).trim())?;
    browser.wait_for("document.querySelectorAll('.host.up .matrix').length === 3")?;
    assert_eq!(browser.eval("location.hash")?, "#/");
    browser.wait_for(&format!("localStorage['apollo.token'] === {}", api.json("session")["token"]))?;
    browser.wait_for_text(".empty", "Nothing is running")?;
    tab_to_and_enter(browser, "nav a", "Jobs")?;
    browser.wait_for_text(".empty", "No jobs yet")?;
    tab_to_and_enter(browser, "nav a", "Accuracy")?;
    browser.wait_for_text(".empty", "Nothing to compare yet")
}

fn watch_accuracy(browser: &mut Browser, host: &Host) -> Result<()> {
    host.ok(&["run", "--each=i=1-12", "--estimate=1m", "--", "true"]);
    browser.wait_for_text("#scored", "12 attempts")?;
    browser.wait_for("document.querySelectorAll('canvas').length === 5")?;
    let share = host.json(&["accuracy"])["runtime"]["within_25_percent"].as_f64().unwrap();
    browser.wait_for_text("#runtime dl", &format!("within 25%{}%", (share * 100.0).round()))?;
    browser.wait_for_text("#wait dl", "predicting 0")?;
    browser.wait_for_text("#job-finish td", "At submit")?;
    browser.wait_for_text("#worst-steps a[href='#/jobs/1']", "run")?;
    browser.wait_for_text("#worst-jobs a[href='#/jobs/1']", "true")?;
    browser.wait_for_text("#corrections td", "bounced")
}

fn watch_and_cancel_a_job(browser: &mut Browser, host: &Host) -> Result<()> {
    tab_to_and_enter(browser, "nav a", "Cluster")?;
    browser.wait_for_text(".tile", "Tasks running0")?;
    let script = format!("echo \"said $v\"; {}; echo later; {}", host.gate("more"), host.gate("end"));
    host.write("values", format!("{NASTY}\ntwo\nthree\nfour\n"));
    let job = host.submit(&["--name", NASTY, "--each=v=@values", "--estimate=1h", "-c", &script]);
    browser.wait_for_text(".tile", "Tasks running3")?;
    browser.wait_for("document.querySelectorAll('.matrix:has(.heat4, .heat5)').length === 3")?;
    browser.wait_for_text("#groups .use", "3")?;
    browser.wait_for_text("td a", NASTY_ON_A_PAGE)?;
    assert_no_markup(browser)?;

    tab_to_and_enter(browser, "td a", NASTY_ON_A_PAGE)?;
    browser.wait_for_text("h1", NASTY_ON_A_PAGE)?;
    browser.wait_for_text(".node", " left")?;
    browser.wait_for_text(".tile", "Time left, by estimates")?;
    tab_to_and_enter(browser, "#tasks a", &format!("run[v={NASTY_ON_A_PAGE}]"))?;
    browser.wait_for_text(".log", r"said <img id=in src=x onerror=alert(1)>\u202e")?;
    host.open("more");
    browser.wait_for_text(".log", "later")?;
    browser.wait_for_text("#critical-path a", "run[v=")?;
    assert_no_markup(browser)?;
    for table in [&["jobs"][..], &["status", &job], &["tasks", &job], &["why", &job, &format!("run[v={NASTY}]")]] {
        let shown = host.ok(table);
        assert!(
            shown.contains(if table == ["jobs"] { &NASTY_IN_A_TABLE[..30] } else { NASTY_IN_A_TABLE })
                && !shown.contains(['\u{1b}', '\u{202e}']),
            "{shown}"
        );
    }

    ["/", "f", "o"].into_iter().try_for_each(|key| browser.press(key))?;
    browser.wait_for("document.querySelectorAll('#tasks tbody tr').length === 1")?;
    tab_to_and_enter(browser, "#tasks a", "run[v=four]")?;
    browser.wait_for_text("#why", "It waits for 1 CPU")?;
    assert!(text(&browser.eval("location.hash")?).starts_with("#/jobs/2?task=3&search=fo"));

    tab_to_and_enter(browser, "button", "Cancel job")?;
    assert_eq!(host.json(&["status", &job])["state"], "running");
    tab_to_and_enter(browser, "dialog[open] button", "Yes, cancel it")?;
    browser.wait_for_text(".heading .state", "cancelled")?;
    assert_eq!(host.json(&["status", &job])["state"], "cancelled");
    host.open("end");
    tab_to_and_enter(browser, "button[aria-disabled=false]", "Retry")?;
    browser.wait_for_text(".heading .state", "succeeded")
}

fn see_failures(browser: &mut Browser, hosts: &mut [Host; 3], api: &Api) -> Result<()> {
    tab_to_and_enter(browser, "nav a", "Jobs")?;
    browser.wait_for_text("tr", "succeeded")?;
    hosts[0]
        .apollo(&["run", "--name=broken", "--each=i=1-3", "-c", "test $i != 2 || { echo no such genome >&2; exit 7; }"])
        .exits(1);
    browser.wait_for_text("tr", "brokenfailed")?;
    let read_only = Api::from(&hosts[0].json(&["dashboard", "--read-only"])).token;
    browser.open(&format!("{}/#/jobs/3?token={read_only}", api.origin))?;
    browser.wait_for_text(".top", "read-only")?;
    browser.wait_for_text("#task", "Exit status 7")?;
    browser.wait_for_text(".log", "no such genome")?;
    assert_eq!(browser.eval(&format!("!{}", Browser::element("button", "Retry")))?, true);

    let background = "getComputedStyle(document.body).backgroundColor";
    let before = browser.eval(background)?;
    tab_to_and_enter(browser, "button", " theme")?;
    browser.wait_for(&format!("{background} !== {before}"))?;
    tab_to_and_enter(browser, "nav a", "Cluster")?;
    hosts[2].kill();
    browser.wait_for_text(".host.down", "Last heard from")
}

#[test]
fn each_page_follows_a_cluster_of_three_and_can_be_worked_by_keyboard() -> Result<()> {
    with_browser(|browser| {
        let (mut hosts, api) = served(1);
        browser.call("Network.enable", json!({}))?;
        log_in(browser, &hosts[0], &api)?;
        watch_accuracy(browser, &hosts[0])?;
        watch_and_cancel_a_job(browser, &hosts[0])?;
        see_failures(browser, &mut hosts, &api)?;
        hosts[0].kill();
        browser.wait_for_text("[role=status]", "may be out of date")?;

        let sent = browser.events.iter().filter(|event| event["method"] == "Network.requestWillBeSent");
        let urls: Vec<_> = sent.map(|event| text(&event["params"]["request"]["url"])).collect();
        assert!(urls.len() > 30 && urls.iter().all(|url| url.starts_with(&format!("{}/", api.origin))), "{urls:?}");
        Ok(())
    })
}

#[test]
fn a_job_that_waits_is_shown_its_start_as_a_guess_and_the_job_in_its_way() -> Result<()> {
    with_browser(|browser| {
        let ([host], api) = served(1);
        host.wait_for_tasks(&host.submit(&["--timeout=1h", "-c", &host.gate("end")]), "running", 1);
        host.submit(&["--estimate=1s", "--", "true"]);
        visit(browser, &api, "")?;
        browser.wait_for_text(".matrix td", "m?")?;
        visit(browser, &api, "jobs/2?task=0")?;
        browser.wait_for_text(".tile", "Starts in")?;
        browser.wait_for_text(".tile", "Time left, a guess")?;
        browser.wait_for_text("#why", "which is a guess")?;
        browser.wait_for_text("#blocked-by a[href='#/jobs/1']", "job 1")
    })
}

#[test]
fn services_are_listed_with_their_replicas() -> Result<()> {
    let ([host], api) = served::<1>(1);
    host.write(
        "job.toml",
        "service.web = { replicas = 2, cpus = 0.5, ready = 'true', run = 'echo serving; sleep 600' }",
    );
    host.ok(&["apply", "job.toml"]);
    with_browser(|browser| {
        visit(browser, &api, "")?;
        browser.wait_for_text("#services td", "2 of 2")?;
        browser.wait_for_text(".matrix td", "never")?;
        tab_to_and_enter(browser, "#services a", "web[replica=2]")?;
        browser.wait_for_text(".log", "serving")?;
        assert_eq!(texts(browser, "#services .state")?, ["ready"; 2]);
        Ok(())
    })
}

#[test]
fn a_job_is_held_changed_and_released_and_loses_a_task() -> Result<()> {
    let ([host], api) = served::<1>(2);
    let job = host.submit(&["--each=i=1-3", "--max-parallel=1", "--", "sleep", "600"]);
    host.wait_for_tasks(&job, "running", 1);
    with_browser(|browser| {
        visit(browser, &api, "usage")?;
        browser.wait_for_text("#hours td", "1")?;
        tab_to_and_enter(browser, "#running a", "run[i=1]")?;
        tab_to_and_enter(browser, "button", "Hold")?;
        browser.wait_for_text(".notice", "It is held")?;
        tab_to_and_enter(browser, "button", "Cancel task")?;
        tab_to_and_enter(browser, "button", "Yes, and skip")?;
        host.wait_for_tasks(&job, "cancelled", 1);
        tab_to_and_enter(browser, "button", "Change")?;
        for (most, outcome) in
            [("0", "document.querySelector('dialog [role=alert]')"), ("2", "!document.querySelector('dialog')")]
        {
            browser.wait_for(&format!("document.querySelector('[name=max_parallel]').value = '{most}'"))?;
            tab_to_and_enter(browser, "dialog button", "Change it")?;
            browser.wait_for(outcome)?;
        }
        tab_to_and_enter(browser, "button", "Release")?;
        host.wait_for_tasks(&job, "running", 2);
        Ok(())
    })
}
