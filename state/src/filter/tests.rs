use proptest::prelude::*;

use super::number::Number;
use super::*;

/// `headers` is `name=value` pairs between spaces. A name alone has a null value.
fn passes(filter: &Filter, headers: &str) -> bool {
    filter.matches(headers.split_whitespace().map(|header| {
        let pair = header.split_once('=');
        pair.map_or((header.as_bytes(), None), |(name, value)| {
            (name.as_bytes(), Some(value.as_bytes()))
        })
    }))
}

fn sql(text: &str) -> Filter {
    Filter::parse(None, Some(text)).unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn refusal(tags: Option<&str>, sql: Option<&str>) -> String {
    match Filter::parse(tags, sql) {
        Err(Error::InvalidFilter { reason }) => reason,
        other => panic!("{tags:?} {sql:?} gave {other:?}"),
    }
}

#[test]
fn tags_match_exactly_and_combine_with_a_condition() {
    let filter = Filter::parse(Some(" A || b c"), None).unwrap();
    assert!(passes(&filter, "millrace-tag=A"));
    for headers in ["millrace-tag=a", "millrace-tag=b", "millrace-tag", "x=A"] {
        assert!(!passes(&filter, headers), "{headers}");
    }
    let both = Filter::parse(Some("A"), Some("n > 1")).unwrap();
    assert!(passes(&both, "millrace-tag=A n=2"));
    assert!(!passes(&both, "millrace-tag=A n=1") && !passes(&both, "n=2"));
    assert!(Filter::parse(Some(" * "), Some(" ")).unwrap().is_all());
}

#[test]
fn only_a_true_condition_passes() {
    let headers =
        "millrace-tag=A n=5 price=5.00 big=9007199254740993 s=it's on=TRUE x-y=1 nil r=1 r=2";
    let truths = [
        "TAGS = 'A'; n = 5.0; n = price; price >= 5; n <= 5; n < 1e1; -1 < n; n <> 6; n != 6",
        "big > 9007199254740992; s = 'it''s'; on; on = true; \"x-y\" = 1; r = 2; TRUE",
        "n between 5 and 5; n NOT BETWEEN 6 AND 9; TAGS IN ('B', 'A'); s NOT IN ('a')",
        "nil IS NULL; absent is null; n IS NOT NULL; NOT(n=6); NOT n = 6 AND n = 5",
        "n = 5 OR n = 6 AND n = 7; absent = 1 OR n = 5; s > 1 OR n = 5; NOT (absent = 1 AND n = 6)",
    ];
    for text in truths.iter().flat_map(|line| line.split(';')) {
        assert!(passes(&sql(text), headers), "{text}");
    }
    for text in ["n = '5.0'", "n > 5", "(n = 5 OR n = 6) AND n = 7", "s = n"] {
        assert!(!passes(&sql(text), headers), "{text}");
        assert!(passes(&sql(&format!("NOT ({text})")), headers), "{text}");
    }
    let unknown = "absent = 1; absent <> 'a'; s > 1; s = 1; n; n = NULL; nil IN ('a'); n = TRUE";
    for text in unknown.split(';') {
        assert!(!passes(&sql(text), headers), "{text}");
        assert!(!passes(&sql(&format!("NOT ({text})")), headers), "{text}");
    }
}

#[test]
fn parts_of_strings_are_found_and_an_absent_header_is_unknown() {
    let headers = "millrace-tag=paid-eu s=it's $a=1 b$=2 contains=x";
    let truths = "s CONTAINS 't''s'; s startswith 'it'; TAGS ENDSWITH '-eu'; s NOT CONTAINS 'T'; \
        s NOT STARTSWITH 't'; s NOT ENDSWITH 'it'; $a = 1 AND b$ = 2; contains CONTAINS 'x'; \
        s CONTAINS 'x' OR TAGS CONTAINS 'id' AND NOT s CONTAINS 'id'";
    for text in truths.split(';') {
        assert!(passes(&sql(text), headers), "{text}");
        assert!(!passes(&sql(&format!("NOT ({text})")), headers), "{text}");
        assert_eq!(sql(text).protocol(), 3, "{text}");
    }
    for test in ["CONTAINS", "STARTSWITH", "ENDSWITH"] {
        for not in ["", "NOT"] {
            assert!(!passes(&sql(&format!("absent {not} {test} 'a'")), headers));
        }
    }
    for text in ["contains = '$'", "\"$a\" = 1", "endswith"] {
        assert_eq!(sql(text).protocol(), 1, "{text}");
    }
}

#[test]
fn a_search_finds_text_that_lies_across_two_steps() {
    use millrace_model::steps::STEP_BYTES;
    let filter = sql("s CONTAINS 'needle'");
    for before in STEP_BYTES - 7..=STEP_BYTES + 1 {
        let start = format!("s={}needl", "n".repeat(before));
        assert!(passes(&filter, &format!("{start}e")), "{before}");
        assert!(!passes(&filter, &start), "{before}");
    }
}

#[test]
fn a_bad_or_oversized_filter_says_what_is_wrong() {
    let chain = |term: &dyn Fn(usize) -> String, count: usize| {
        Vec::from_iter((0..count).map(term)).join(" OR ")
    };
    let nested = |depth: usize| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
    for (text, problem) in [
        ("a =", "expected a header or a value at byte 3"),
        ("a = 1 AND", "expected a header or a value"),
        ("a = 1 b", "expected AND, OR or the end at byte 6"),
        ("a > 'b'", "only numbers have an order"),
        ("a BETWEEN 'a' AND 'b'", "only numbers have an order"),
        ("a IN (1)", "IN takes only strings"),
        ("a = 'b", "a quote is not closed"),
        ("(a", "expected AND, OR or )"),
        ("a = 1.2.3", "a number is malformed"),
        ("a CONTAINS b", "expected a string"),
        ("a NOT ENDSWITH ''", "is empty"),
        ("'a' STARTSWITH 'a'", "only a header"),
        ("7", "expected a comparison"),
        (&nested(DEPTH_MAX + 1), "nests too deeply"),
        (&"(".repeat(TEXT_BYTES_MAX), "nests too deeply"),
        (&"NOT ".repeat(1000), "nests too deeply"),
        (&chain(&|_| "a".into(), COMPARISONS_MAX + 1), "comparisons"),
        (&chain(&|n| format!("h{n}"), NAMES_MAX + 1), "headers"),
        (&"a".repeat(TEXT_BYTES_MAX + 1), "more than 4096 bytes"),
    ] {
        let reason = refusal(None, Some(text));
        assert!(reason.contains(problem), "{text}: {reason}");
    }
    assert!(passes(&sql(&nested(DEPTH_MAX)), "a=true"));
    assert!(passes(
        &sql(&chain(&|n| format!("h{n}"), NAMES_MAX)),
        "h31=true"
    ));
    assert!(refusal(Some("A||"), None).contains("empty"));
    assert!(refusal(Some("A||*"), None).contains("several"));
}

#[test]
fn spelling_does_not_make_filters_differ_and_storing_keeps_them() {
    let one = Filter::parse(Some("A||B"), Some("a=1 and b in ('x','y')")).unwrap();
    let other = Filter::parse(Some("B || A"), Some("(a = 1.0) AND b IN ('y', 'x')")).unwrap();
    assert_eq!(one, other);
    assert_ne!(sql("a = 1"), sql("b = 1"));
    let stored: Filter = postcard::from_bytes(&postcard::to_stdvec(&one).unwrap()).unwrap();
    assert_eq!((&stored, stored.tags()), (&one, Some("A||B")));
}

proptest! {
    #[test]
    fn numbers_compare_by_value(one: i64, other: i64, zeros in 0..9usize, is_near: bool) {
        let other = if is_near { one.saturating_add(other % 2) } else { other };
        let scaled = format!("{other}{}.0e-{zeros}", "0".repeat(zeros));
        let parse = |text: &str| Number::parse(text.as_bytes()).unwrap();
        prop_assert_eq!(parse(&one.to_string()).compare(parse(&scaled)), one.cmp(&other));
    }

    #[test]
    fn any_text_is_refused_or_excludes_its_negation(
        text in "((a|b|1|-|e|\\.|'|\"|é|\\(|\\)|=|<|>|,|NOT|AND|OR|IN|IS|NULL|BETWEEN) ?){1,7}",
    ) {
        if let Ok(filter) = Filter::parse(None, Some(&text)) {
            let negation = sql(&format!("NOT ({text})"));
            prop_assert!(!(passes(&filter, "a=1 b=true") && passes(&negation, "a=1 b=true")));
        }
    }
}
