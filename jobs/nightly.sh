#!/bin/sh
# Label what has arrived since the last run, and keep each run's figures.
#
#   jobs/nightly.sh IN_FOLDER OUT_FOLDER LOG_FOLDER [classify's flags]
#   crontab:  30 2 * * *  CNEWSCLS_MODEL=/srv/news/model /srv/news/nightly.sh /srv/news/crawl /srv/news/labelled /srv/news/logs
#
# It prints nothing on a good night, so cron sends mail only when there is something to do.
# Exit: 0; classify's own code if that failed; 3 if it finished with warnings, such as drift.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 IN_FOLDER OUT_FOLDER LOG_FOLDER [classify's flags]" >&2; exit 2; }
input=$1 output=$2 logs=$3
shift 3
mkdir -p "$logs"
run="$logs/$(date +%Y-%m-%dT%H%M%S)-$$"

status=0
cnewscls classify "$input" "$output" --summary "$run.json" "$@" 2>"$run.log" || status=$?
if [ "$status" -ne 0 ]; then
    echo "classify failed; the next run goes on from here. The end of $run.log:" >&2
    tail -n 20 "$run.log" >&2
    exit "$status"
fi
if ! grep -q '"warnings": \[\]' "$run.json"; then
    echo "classify finished with warnings; the figures are in $run.json." >&2
    grep '^Warning: ' "$run.log" >&2
    exit 3
fi
