#!/bin/sh
# Label the files that have arrived since the last run, and keep each run's log, summary and report.
#
#   jobs/nightly.sh IN_FOLDER OUT_FOLDER LOG_FOLDER [classify's flags]
#   crontab:  30 2 * * *  CNEWSCLS_MODEL=/srv/news/models/current /srv/news/nightly.sh /srv/news/crawl /srv/news/labelled /srv/news/logs
#
# After retrain.sh has switched the model, new files get the new model and finished files stay as they are.
# Pass --overwrite to label those again as well.
#
# It prints nothing on a good night, so cron sends mail only when there is something to do. It exits with 0,
# with classify's own code if that failed, or with 3 if it finished with warnings, such as drift.
set -eu
[ $# -ge 3 ] || { echo "Usage: $0 IN_FOLDER OUT_FOLDER LOG_FOLDER [classify's flags]" >&2; exit 2; }
input=$1 output=$2 logs=$3
shift 3
mkdir -p "$logs"
run="$logs/$(date +%Y-%m-%dT%H%M%S)-$$"

keep=--keep-finished
for flag; do
    [ "$flag" != --overwrite ] || keep=
done

status=0
cnewscls classify "$input" "$output" --summary "$run.json" --report "$run.html" $keep "$@" \
    2>"$run.log" || status=$?
if [ "$status" -ne 0 ]; then
    echo "classify failed, and its finished work is kept. $run.log ends with:" >&2
    tail -n 20 "$run.log" >&2
    exit "$status"
fi
# The job's own key is indented by one space. Each group of --by has such a key too, further in.
if ! grep -q '^ "warnings": \[\]' "$run.json"; then
    echo "classify finished with warnings. Its report is in $run.html, and its summary in $run.json." >&2
    grep '^Warning: ' "$run.log" >&2
    exit 3
fi
