#!/usr/bin/env bash
# Runs a suite, compares it with its baselines, and publishes the reports.
#
#   ci/nightly.sh SUITE HISTORY SITE [options of `bench run`]
#
# HISTORY keeps one folder for each run, and two files that each name a baseline: `accepted`, the
# last run that someone accepted, and `passed`, the last night that passed. A night that fails
# changes neither, so a regression fails every night until it is mended, or accepted with ACCEPT=1.
# The file `regressed` exists meanwhile.
# SITE gets index.html, which has every series and then tonight's report; the same page as
# history.html; and summary.md.
# BENCH names the command, THRESHOLD the smallest regression, and ENGINE the one engine to judge.
# Exits 1 on a regression or on a row that is invalid or has vanished, and 2 on bad input.
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 SUITE HISTORY SITE [options of bench run]" >&2
  exit 2
fi
suite=$1 history=$2 site=$3 bench=${BENCH:-bench} threshold=${THRESHOLD:-3%} accept=${ACCEPT:-0}
shift 3
mkdir -p -- "$history" "$site"

# A history from release 0.1.0 names no baseline. Its latest finished run becomes the accepted one.
if [[ ! -f $history/accepted ]]; then
  : > "$history/accepted"
  for report in "$history"/[0-9]*/report.html; do
    if [[ -f $report ]]; then basename -- "${report%/*}" > "$history/accepted"; fi
  done
fi
touch -- "$history/passed"

while name=$(date -u +%Y%m%dT%H%M%SZ); [[ -e $history/$name ]]; do sleep 1; done
tonight=$history/$name
mkdir -- "$tonight"
status=0
"$bench" run "$suite" --out "$tonight" "$@" || status=$?
if [[ ! -f $tonight/report.html ]]; then exit $((status ? status : 1)); fi

# After a regression, a night that cannot tell has not shown that it is mended.
strict=
if [[ -f $history/regressed ]]; then strict=--strict; fi

: > "$site/summary.md"
while read -r baseline; do
  compared=0 page=$tonight/compare-$baseline.md
  "$bench" compare "$history/$baseline" "$tonight" --threshold "$threshold" --markdown "$page" \
    $strict ${ENGINE:+--engine "$ENGINE"} < /dev/null || compared=$?
  if [[ $accept != 1 ]]; then
    if ((compared == 1)); then touch -- "$history/regressed"; fi
    if ((compared > status)); then status=$compared; fi
  fi
  {
    printf '# Against the run %s\n\n' "$baseline"
    if [[ -f $page ]]; then cat -- "$page"; else echo "The two runs could not be compared."; fi
    echo
  } >> "$site/summary.md"
done < <(sort -u -- "$history/accepted" "$history/passed")

if [[ $strict && $accept != 1 ]] && ((status == 1)); then
  printf 'An earlier night regressed, and this one does not show it mended. Mend it, or accept a night.\n\n' |
    tee -a -- "$site/summary.md"
fi

# Nothing can be told against a disturbed run, so it is never a baseline.
if grep -qE '"code": "(machine_busy|kernel_compiled)"' -- "$tonight/summary.json"; then
  printf 'This run was disturbed, so it does not become a baseline.\n\n' | tee -a -- "$site/summary.md"
  if [[ $accept == 1 ]]; then status=$((status ? status : 1)); fi
elif ((status == 0)); then
  rm -f -- "$history/regressed"
  # On exit, so that the page holds tonight against an earlier night and not against itself.
  trap 'echo "$name" > "$history/passed"' EXIT
  if [[ $accept == 1 || ! -s $history/accepted ]]; then
    echo "$name" | tee -- "$history/passed" > "$history/accepted"
    printf 'This run is now the accepted baseline.\n\n' >> "$site/summary.md"
  fi
fi

# Published first, so that tonight's report is there even if the history cannot be read.
cp -- "$tonight/report.html" "$site/index.html"
cat -- "$tonight/report.md" >> "$site/summary.md"
"$bench" history "$history" --threshold "$threshold" ${ENGINE:+--engine "$ENGINE"} --with-report --out "$site/index.html"
cp -- "$site/index.html" "$site/history.html"
exit "$status"
