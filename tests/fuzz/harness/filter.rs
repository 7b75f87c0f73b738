//! Filters: tags, a condition, and then the names and values of a record's headers.

use millrace_state::filter::Filter;

use super::input::{join, split};

pub fn run(input: &[u8]) -> bool {
    let parts = split(input.get(1..).unwrap_or_default());
    let [tags, sql, headers @ ..] = &parts[..] else {
        return false;
    };
    let (tags, sql) = (String::from_utf8_lossy(tags), String::from_utf8_lossy(sql));
    let Ok(filter) = Filter::parse(Some(&tags), Some(&sql)) else {
        return false;
    };
    // The catalog stores the text.
    assert_eq!(Filter::parse(filter.tags(), filter.sql()).unwrap(), filter);
    let headers = || {
        headers
            .chunks(2)
            .map(|pair| (pair[0], pair.get(1).copied()))
    };
    let passes = filter.matches(headers());
    if let Ok(negation) = Filter::parse(None, Some(&format!("NOT ({sql})"))) {
        assert!(!(passes && negation.matches(headers())));
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |sql| {
        join(
            0,
            &[
                "A || b",
                sql,
                "millrace-tag",
                "A",
                "n",
                "5.0e0",
                "s",
                "it's",
                "on",
                "true",
            ],
        )
    };
    let conditions = [
        "",
        "TAGS = 'A' AND n >= 5 OR NOT (n <> -1.5e+30)",
        "n NOT BETWEEN 6 AND 9007199254740993 and s IN ('it''s', 'b')",
        "\"x-y\" IS NOT NULL or on = TRUE or on or n < s or n != NULL",
    ];
    conditions.map(seed).into()
}
