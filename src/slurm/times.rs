//! Moments and spans of time, as Slurm reads and writes them.

use apollo_shared::model::time::{Micros, Moment};
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;

use crate::output::clock::timestamp;

const UNITS: [(&str, u64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3_600), ("days", 86_400), ("weeks", 604_800)];
const TIMES_OF_DAY: [(&str, i8); 5] = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

fn parts(time: Micros) -> [u64; 4] {
    let seconds = time.millis() / 1_000;
    [seconds / 86_400, seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60]
}

/// As `squeue` has it: `1:05`.
pub(super) fn brief(time: Micros) -> String {
    match parts(time) {
        [0, 0, minutes, seconds] => format!("{minutes}:{seconds:02}"),
        [0, hours, minutes, seconds] => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => full(time),
    }
}

/// As `sacct` and `scontrol` have it: `00:01:05`.
pub(super) fn full(time: Micros) -> String {
    let [days, hours, minutes, seconds] = parts(time);
    format!("{}{hours:02}:{minutes:02}:{seconds:02}", if days > 0 { format!("{days}-") } else { String::new() })
}

/// CPU time: `01:05.250` below an hour.
pub(super) fn precise(time: Micros) -> String {
    match parts(time) {
        [0, 0, minutes, seconds] if time.millis() > 0 => {
            format!("{minutes:02}:{seconds:02}.{:03}", time.millis() % 1_000)
        }
        _ => full(time),
    }
}

pub(super) fn date(at: Moment) -> String {
    timestamp(at).to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%dT%H:%M:%S").to_string()
}

/// As `Fri Jan 01 08:00:00 2027`.
pub(super) fn in_words(at: Moment) -> String {
    timestamp(at).to_zoned_datetime(TimeZone::system()).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// Reads a moment. With `is_ahead`, a time of day that has passed is tomorrow's.
pub(super) fn moment(text: &str, now: Moment, is_ahead: bool) -> Result<Moment, String> {
    read(&text.to_ascii_lowercase(), now, is_ahead)
        .ok_or_else(|| format!("`{text}` is not a moment; write now+10minutes, 16:00, tomorrow or 2027-01-31T16:00:00"))
}

const YEAR_9000: u64 = 221_845_392_000 * 1_000_000;

fn read(text: &str, now: Moment, is_ahead: bool) -> Option<Moment> {
    if let Some(rest) = text.strip_prefix("now") {
        let Some((sign, rest)) = rest.split_at_checked(1) else { return Some(now) };
        let (digits, unit) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        let (_, seconds) = UNITS.into_iter().find(|(name, _)| name.starts_with(unit))?;
        let span = u64::from(digits.parse::<u32>().ok()?).saturating_mul(seconds * 1_000_000);
        return match sign {
            "+" => Some(Moment(now.0.saturating_add(span))).filter(|at| at.0 < YEAR_9000),
            "-" => Some(Moment(now.0.saturating_sub(span))),
            _ => None,
        };
    }
    let local = timestamp(now).to_zoned_datetime(TimeZone::system()).datetime();
    let named = TIMES_OF_DAY.into_iter().find(|(name, _)| *name == text).map(|(_, hour)| Time::constant(hour, 0, 0, 0));
    let of_day = named.or_else(|| {
        ["%H:%M", "%H:%M:%S", "%I:%M%P", "%I:%M %P"].iter().find_map(|form| Time::strptime(form, text).ok())
    });
    let civil = match (text, of_day) {
        (_, Some(time)) if is_ahead && time <= local.time() => local.date().tomorrow().ok()?.to_datetime(time),
        (_, Some(time)) => local.date().to_datetime(time),
        ("today", _) => local.date().into(),
        ("tomorrow", _) => local.date().tomorrow().ok()?.into(),
        _ => {
            let american = || ["%m/%d/%y", "%m%d%y"].iter().find_map(|form| Date::strptime(form, text).ok());
            text.to_ascii_uppercase().parse::<DateTime>().ok().or_else(|| american().map(Into::into))?
        }
    };
    Some(Moment(civil.to_zoned_datetime(TimeZone::system()).ok()?.timestamp().as_microsecond().max(0) as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOW: Moment = Moment(1_800_000_000_000_000);

    #[test]
    fn a_moment_is_relative_a_time_of_day_or_a_date() {
        let ahead = |text: &str| moment(text, NOW, true).map(|at| (at.0 as i64 - NOW.0 as i64) / 1_000_000);
        assert_eq!(["now", "now+90", "NOW+2hours", "now-1day"].map(ahead), [0, 90, 7_200, -86_400].map(Ok));
        assert!(["noon", "04:30", "4:30pm", "tomorrow"].map(ahead).iter().all(|it| matches!(it, Ok(1..=90_000))));
        assert_eq!(ahead(&date(NOW)), Ok(0));
        assert!(
            ["soon", "now+", "now+1fortnight", "now+4294967295weeks", "25:00"].map(ahead).iter().all(Result::is_err)
        );
    }

    proptest! {
        #[test]
        fn any_text_gives_a_moment_or_a_message(text in "(now[+-]?)?[0-9:/TÉa-z-]{0,14}") {
            prop_assert!(moment(&text, NOW, true).err().is_none_or(|reason| reason.contains(&text)));
        }
    }
}
