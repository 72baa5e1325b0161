import json
import os
import sqlite3
import sys
from pathlib import Path

database = sqlite3.connect(":memory:")
database.execute("create table words (word)")
database.executemany("insert into words values (?)", [[word] for word in Path("data/words").read_text().split()])
words = [word for (word,) in database.execute("select word from words order by word")]
Path("result").write_text(f"{json.dumps(words)} {Path('.env').exists()}\n")
print(sys.argv[1], os.environ["NAME"], input())
