//! What a limit may be called, in any store.

const MAX_BYTES: usize = 128;

/// Checks a limit's name. It becomes part of a Redis key, where `:` and braces have a meaning.
pub(crate) fn check_limit_name(name: &str) -> Result<(), String> {
    check_name("limiter name", name, "-_.@/")
}

/// Checks that `name` has only ASCII letters, digits and `marks`.
pub(crate) fn check_name(what: &str, name: &str, marks: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
    if (1..=MAX_BYTES).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(MAX_BYTES).collect();
    Err(format!(
        "the {what} {shown:?} must be 1 to {MAX_BYTES} ASCII letters, digits and any of {marks}"
    ))
}
