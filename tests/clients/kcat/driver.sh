#!/usr/bin/env bash
# kcat, on the system's librdkafka. See ../README.md.
set -euo pipefail

mode=$1
kcat=(kcat -b "$2")
names=()
for word in "${@:3}"; do
    if [[ $word == *=* ]]; then kcat+=(-X "$word"); else names+=("$word"); fi
done

# One kcat for each record, since its headers are flags. With -Z, empty means null.
produce() {
    local line=0 text key value headers header flags report
    local delivered='delivered to partition ([0-9]+) \(offset ([0-9]+)\)'
    while IFS= read -r text; do
        # `read` would take two tabs for one.
        IFS='|' read -r _ key value headers <<<"${text//$'\t'/|}"
        flags=()
        for header in ${headers//,/ }; do flags+=(-H "$header"); done
        report=$("${kcat[@]}" -P -vvv -t "$1" -Z -K '|' "${flags[@]}" 2>&1 \
            <<<"${key#NULL}|${value#NULL}") || true
        if [[ $report =~ $delivered ]]; then
            printf 'ack\t%s\t%s\t%s\t%s\n' "$line" "${BASH_REMATCH[@]:1}" "$(date +%s%3N)"
        else
            printf 'failed\t%s\t%q\n' "$line" "$report"
        fi
        line=$((line + 1))
    done
}

# Without -E, kcat gives up as soon as no broker is reachable.
consume() {
    "${kcat[@]}" -E -u -Z -X auto.offset.reset=earliest \
        -f 'record\t%p\t%o\t%T\t%k\t%s\t%h\n' -G "$2" "$1" &
    cat >/dev/null
    kill $!
    wait $!
}

admin() {
    local command topic
    while read -r command topic; do
        printf ok
        case $command in
            topics) "${kcat[@]}" -L | awk -F '"' '/^  topic /{ printf "\t%s", $2 }' ;;
            partitions) "${kcat[@]}" -L -t "$topic" | awk '/^  topic /{ printf "\t%s", $4 }' ;;
            *) exit 2 ;;
        esac
        echo
    done
}

case $mode in
    produce) produce "${names[@]}" ;;
    consume) consume "${names[@]}" ;;
    admin) admin ;;
    *) exit 2 ;;
esac
