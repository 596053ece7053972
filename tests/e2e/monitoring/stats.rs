//! `cubelet stats`.

use serde_json::Value;

use crate::support::{Run, on_node, sh};

const MIB: u64 = 1 << 20;

#[test]
fn stats_show_what_each_sandbox_uses() {
    on_node(|node| {
        let work = "import http.server, threading
held = bytearray(b'x') * (48 << 20)
open('/written', 'wb').write(b'x' * (8 << 20))
def spin():
    while True: pass
threading.Thread(target=spin).start()
server = http.server.HTTPServer(('', 80), http.server.SimpleHTTPRequestHandler)
print('up', flush=True)
server.serve_forever()";
        node.command("run -d --name busy --memory 256m -w / host python3 -c")
            .arg(work)
            .finish()
            .ok();
        node.ok("run -d --name idle --network none host sleep 1000");
        node.until_logged("busy", "up");
        let ip = node.inspect("busy")["status"]["podIP"].as_str().unwrap().to_owned();
        sh(&format!("curl -sf --noproxy '*' -o /dev/null http://{ip}/written"));

        let all = node.json("stats -o json");
        let of =
            |index: usize, pointer: &str| all[index].pointer(pointer).unwrap().as_u64().unwrap();
        assert_eq!((&all[0]["name"], &all[1]["name"]), (&"busy".into(), &"idle".into()));
        assert!((48 * MIB..128 * MIB).contains(&of(0, "/memory/bytes")), "{all}");
        assert!((8 * MIB..9 * MIB).contains(&of(0, "/disk/bytes")), "{all}");
        assert!((8 * MIB..10 * MIB).contains(&of(0, "/network/sentBytes")), "{all}");
        assert!(all[0]["cpu"]["cores"].as_f64().unwrap() > 0.0, "{all}");
        assert_eq!((of(0, "/pids"), of(0, "/memory/limitBytes")), (2, 256 * MIB));
        assert!(of(1, "/memory/bytes") < 8 * MIB && of(1, "/disk/bytes") < MIB, "{all}");
        assert_eq!((of(1, "/pids"), of(1, "/network/sentBytes")), (1, 0));
        assert_eq!(all[1]["cpu"]["cores"], 0.0);

        let table = node.ok("stats idle");
        assert!(table.starts_with("NAME ") && table.lines().count() == 2, "{table}");
        node.attempt("stats nobody").refused(&["nobody"]);

        let mut live = node.command("stats -f -o json").background();
        let mut listed =
            || serde_json::from_str::<Value>(&live.line()).unwrap().as_array().unwrap().len();
        assert_eq!(listed(), 2);
        node.ok("rm --force busy");
        while listed() != 1 {}
    });
}
