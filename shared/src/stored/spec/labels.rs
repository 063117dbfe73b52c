//! What a step asks of a host's labels. A condition is stored as text, so that it costs no more than a label.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

/// Starts a condition that is negated, and the key of an ability. No user can type it.
const MARK: char = '\0';

/// The ability of a host that can run images.
pub const IMAGES: &str = "images";

/// Starts the key of a condition that any label's name or value may meet.
pub const FEATURE: &str = "feature ";

/// The entry of a step's `on` that asks for a label whose name or value is one of `any`.
pub fn featuring(any: &[&str]) -> (String, String) {
    let condition = condition(any, false);
    (format!("{MARK}{FEATURE}{condition}"), condition)
}

/// The condition that a label has one of these values, or with `is_negated` none of them.
pub fn condition(values: &[&str], is_negated: bool) -> String {
    is_negated.then_some(MARK).into_iter().chain(values.join("|").chars()).collect()
}

/// A host that lacks the label meets only a negated condition.
pub fn meets(label: Option<&str>, condition: &str) -> bool {
    let values = condition.strip_prefix(MARK).unwrap_or(condition);
    let is_listed = label.is_some_and(|own| own == values || values.split('|').any(|value| value == own));
    is_listed != condition.starts_with(MARK)
}

/// The entry of a step's `on` that asks for one of a host's [abilities](crate::stored::record::HostProfile::abilities).
pub fn requiring(ability: &str) -> (String, String) {
    (format!("{MARK}{ability}"), String::new())
}

pub fn ability_in(key: &str) -> Option<&str> {
    key.strip_prefix(MARK)
}

/// One entry of a step's `on`, for a message.
pub fn describe(key: &str, condition: &str) -> String {
    match (ability_in(key), condition.strip_prefix(MARK)) {
        (Some(IMAGES), _) => "support for images".into(),
        (Some(ability), _) => ability.into(),
        (None, Some(values)) => format!("{key}!={values}"),
        (None, None) => format!("{key}={condition}"),
    }
}
