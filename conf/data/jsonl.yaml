# As `file`, but always one file with a JSON object on each line, whatever its name.
defaults: [file, _self_]

kind: jsonl
