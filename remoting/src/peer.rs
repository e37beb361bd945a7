//! How a peer says what it is.

/// `LanguageCode.java`, in the order of its codes.
pub const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP", "OMS",
    "RUST", "NODE_JS",
];

/// The name of an ordinal in `MQVersion.java`, such as `V5_5_1`.
pub fn version_name(ordinal: i32) -> String {
    // From 4.0.0 to 5.9.9 each number has a snapshot and a release. Those before follow no rule.
    let step @ 0..400 = ordinal.wrapping_sub(212) else { return ordinal.to_string() };
    let (number, suffix) = (400 + step / 2, if step % 2 == 0 { "_SNAPSHOT" } else { "" });
    format!("V{}_{}_{}{suffix}", number / 100, number / 10 % 10, number % 10)
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_have_the_names_that_java_gives_them() {
        assert_eq!(
            [515, 409, 412, 63].map(super::version_name),
            ["V5_5_1", "V4_9_8", "V5_0_0_SNAPSHOT", "63"]
        );
    }
}
