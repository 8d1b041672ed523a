//! A minimal HTTP server on loopback, which records its requests.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The names are in lowercase.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn is_download_of(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(&format!("/{file}"))
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Response {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    /// It may be shorter than the `content-length` header.
    pub body: Vec<u8>,
    /// Keeps the connection open after the body, until the client closes it.
    pub stalls: bool,
}

impl Response {
    pub fn new(status: u16, body: &[u8]) -> Self {
        let response = Self { status, headers: BTreeMap::new(), body: body.into(), stalls: false };
        response.with_header("content-length", body.len())
    }

    pub fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        thread::spawn(move || {
            thread::scope(|scope| {
                for stream in listener.incoming() {
                    scope.spawn(|| {
                        let stream = stream.unwrap();
                        let request = read_request(&stream);
                        requests.lock().unwrap().push(request.clone());
                        // The client may close the connection without reading an error's body.
                        _ = write_response(&stream, &request, &handler(&request));
                    });
                }
            })
        });
        server
    }

    /// Returns the requests since the previous call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let request_line = lines.next().unwrap();
    let mut words = request_line.split(' ').map(String::from);
    let headers = lines.map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
    Request { method: words.next().unwrap(), path: words.next().unwrap(), headers: headers.flatten().collect() }
}

fn write_response(mut stream: &TcpStream, request: &Request, response: &Response) -> std::io::Result<()> {
    let headers: String = response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    stream.write_all(format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n{headers}\r\n", response.status).as_bytes())?;
    if request.method != "HEAD" {
        stream.write_all(&response.body)?;
    }
    if response.stalls {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
